"""Runners that go over HTTP on loopback, with the same client: `llamakv serve` and llama-server."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.runners import CALLERS, CANCEL_AFTER_SECONDS, expect


class Process:
    """A server on a free port, with a folder of its own as its working directory."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.computed = 0
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(self.port)],
                stdout=log,
                stderr=log,
                cwd=self._folder.name,
                env={**os.environ, **environment},
            )
        self._wait_until_up()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    def stop(self) -> None:
        """Close, after the server has had the time to write out what it keeps."""
        self._process.terminate()
        self._process.wait()
        self.close()

    def send(self, path: str, body: dict[str, Any] | None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=200)
        connection.request(
            "GET" if body is None else "POST", path, None if body is None else json.dumps(body)
        )
        return connection

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with contextlib.closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            text = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {text!r}")
        return json.loads(text)

    def _last_event(self, path: str, body: dict[str, Any]) -> Any:
        with contextlib.closing(self.send(path, body)) as connection:
            lines = [line for line in connection.getresponse() if b"{" in line]
        return json.loads(lines[-1].removeprefix(b"data:"))

    def _abandon(self, path: str, body: dict[str, Any]) -> None:
        with contextlib.closing(self.send(path, body)):
            time.sleep(CANCEL_AFTER_SECONDS)

    def _wait_until_up(self) -> None:
        for _ in range(2400):
            if self._process.poll() is not None:
                break
            with contextlib.suppress(OSError, RuntimeError):
                self.call("/health")
                return
            time.sleep(0.05)
        log = self._log.read_text(errors="replace")[-2000:]
        self.close()
        raise RuntimeError(f"The server did not start:\n{log}")


class Served(Process):
    """`llamakv serve`, with the options of an engine that has no disk tier.

    The option `libraries` names a folder with another build of llama.cpp. With `cramped`, the
    engine is told that only the model's own size is free, which leaves its experts no packed copy.
    """

    def __init__(self, model: Path, threads: int, options: dict[str, Any]) -> None:
        command = [sys.executable, "-m", "llamakv", "serve", str(model)]
        options = dict(options)
        environment = {}
        if libraries := options.pop("libraries", None):
            environment["LLAMA_CPP_LIB_PATH"] = libraries
        if options.pop("cramped", False):
            environment["LLAMAKV_FREE_RAM"] = str(model.stat().st_size)
        for name, value in {"n_threads": threads, "cache_dir_size": 0, **options}.items():
            flag = name.replace("_", "-")
            command += [f"--no-{flag}"] if value is False else [f"--{flag}", str(value)]
        super().__init__(command, environment)

    def generate(
        self, prompt: list[int], count: int, *, caller: int = 0, stream: bool = False
    ) -> list[int]:
        body = openai_completion(prompt, count, stream=stream, return_token_ids=not stream)
        reply = self._last_event("/v1/completions", body)
        usage = reply["usage"]
        self.computed += usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        expect(usage["completion_tokens"], count)
        return [] if stream else list(reply["choices"][0]["token_ids"])

    def forget(self) -> None:
        self.call("/reset", {})

    def share(self, prefix: list[int]) -> None:
        self.generate(prefix, 1)

    @contextlib.contextmanager
    def abandoned(self, prompt: list[int]) -> Iterator[None]:
        self._abandon("/v1/completions", openai_completion(prompt, 1, stream=True))
        yield
        while self.call("/cache")["running"]:
            time.sleep(0.1)


def openai_completion(prompt: list[int], count: int, **fields: Any) -> dict[str, Any]:
    greedy = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
    return {"prompt": prompt, "max_tokens": count, **greedy, **fields}


class Server(Process):
    """llama-server, or a fork of it."""

    def __init__(
        self, binary: Path, model: Path, threads: int, flags: list[str], *, erases: bool = True
    ) -> None:
        command = [str(binary), "-m", str(model), "-t", str(threads), "-tb", str(threads)]
        command += ["--slot-save-path", "./", *flags]
        super().__init__(command, {"LD_LIBRARY_PATH": str(binary.parent)})
        self._erases, self._slots = erases, len(self.call("/slots"))
        # With a slot for each caller, callers name theirs, which spares the server a search.
        self._pins = self._slots >= CALLERS

    def generate(
        self, prompt: list[int], count: int, *, caller: int = 0, stream: bool = False
    ) -> list[int]:
        body = _completion(prompt, count, stream=stream, id_slot=caller if self._pins else -1)
        reply = self._last_event("/completion", body)
        if "UTF-8" in str(reply.get("error")):
            return []  # Random weights write such bytes. The work is done, but cannot be reported.
        if "timings" not in reply:
            raise RuntimeError(f"The server answered: {reply}")
        self.computed += reply["timings"]["prompt_n"]
        expect(reply["timings"]["predicted_n"], count)
        return list(reply.get("tokens", ()))

    def forget(self) -> None:
        for slot in range(self._slots):
            if self._erases:
                self.call(f"/slots/{slot}?action=erase", {})
            else:  # The fork sometimes never answers that, so its slots are overwritten.
                self.generate([5, 6, 7], 1, caller=slot)

    def share(self, prefix: list[int]) -> None:
        self.generate(prefix, 1)
        self.save()
        for slot in range(1, self._slots):
            self.restore(slot)

    def save(self) -> None:
        self.call("/slots/0?action=save", {"filename": "prefix"})

    def restore(self, slot: int) -> None:
        self.call(f"/slots/{slot}?action=restore", {"filename": "prefix"})

    @contextlib.contextmanager
    def abandoned(self, prompt: list[int]) -> Iterator[None]:
        self._abandon("/completion", _completion(prompt, 1, stream=True))
        yield
        while any(slot["is_processing"] for slot in self.call("/slots")):
            time.sleep(0.1)


def _completion(prompt: list[int], count: int, **fields: Any) -> dict[str, Any]:
    greedy = {"temperature": 0, "top_k": 1, "ignore_eos": True, "cache_prompt": True}
    return {"prompt": prompt, "n_predict": count, "return_tokens": True, **greedy, **fields}
