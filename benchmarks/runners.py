"""One interface to llamakv, llama-server and `llama_cpp.Llama`: token ids in, a reply out."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from llamakv import BlockingEngine

CALLERS = 8
CANCEL_AFTER_SECONDS = 0.2


class Runner(Protocol):
    computed: int
    """Prompt tokens that it has computed, by its own count."""

    def generate(
        self, prompt: list[int], count: int, *, caller: int = 0, stream: bool = False
    ) -> list[int]:
        """Generate exactly `count` greedy tokens. Several callers may do so at once."""

    def forget(self) -> None:
        """Drop every cached token."""

    def share(self, prefix: list[int]) -> None:
        """Have the prefix cached for all callers."""

    def abandoned(self, prompt: list[int]) -> contextlib.AbstractContextManager[None]:
        """Start a request and cancel it in its prefill. On exit, wait until all is quiet."""

    def close(self) -> None: ...


def _expect(generated: int, count: int) -> None:
    if generated != count:
        raise RuntimeError(f"Asked for {count} tokens and got {generated}.")


class Llamakv:
    def __init__(self, model: Path, threads: int, options: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.interrupts = options.pop("interrupts", False)
        if options.get("cache_dir") is True:
            options = {**options, "cache_dir": self._folder.name}
        self.engine = BlockingEngine(model, n_threads=threads, **options)
        self.computed = 0

    def generate(
        self, prompt: list[int], count: int, *, caller: int = 0, stream: bool = False
    ) -> list[int]:
        reply = self.engine.complete(prompt, max_tokens=count, temperature=0, ignore_eos=True)
        for _ in reply if stream else ():
            pass
        usage = reply.result().usage
        self.computed += usage.prompt_tokens - usage.cached_tokens
        _expect(usage.completion_tokens, count)
        return reply.token_ids

    def forget(self) -> None:
        self.engine.reset()

    def share(self, prefix: list[int]) -> None:
        self.engine.prefill(prefix).result()

    @contextlib.contextmanager
    def abandoned(self, prompt: list[int]) -> Iterator[None]:
        reply = self.engine.complete(prompt, max_tokens=1)
        time.sleep(CANCEL_AFTER_SECONDS)
        reply.cancel()
        yield
        reply.result()

    def close(self) -> None:
        self.engine.close()
        self._folder.cleanup()


class Llama:
    """It holds one conversation and cannot be interrupted, so callers take turns on one thread."""

    def __init__(self, model: Path, threads: int, options: dict[str, Any]) -> None:
        import llama_cpp
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        options = {"n_ctx": 4096, **options}
        if draft := options.pop("lookup", None):
            options["draft_model"] = LlamaPromptLookupDecoding(3, num_pred_tokens=draft)
            options["logits_all"] = True
        self._llama: Any = llama_cpp.Llama(
            str(model), n_threads=threads, n_threads_batch=threads, verbose=False, **options
        )
        self._thread = ThreadPoolExecutor(1)
        self.computed = 0

    def generate(
        self, prompt: list[int], count: int, *, caller: int = 0, stream: bool = False
    ) -> list[int]:
        return self._thread.submit(self._generate, prompt, count).result()

    def _generate(self, prompt: list[int], count: int) -> list[int]:
        # Its token generator is its fastest way: it skips detokenizing and stop strings.
        held = self._llama.input_ids[: self._llama.n_tokens].tolist()
        self.computed += len(prompt) - self._llama.longest_token_prefix(held, prompt[:-1])
        tokens = self._llama.generate(prompt, temp=0, repeat_penalty=1.0)
        return [next(tokens) for _ in range(count)]

    def forget(self) -> None:
        self._llama.reset()

    def share(self, prefix: list[int]) -> None:
        self.generate(prefix, 1)

    @contextlib.contextmanager
    def abandoned(self, prompt: list[int]) -> Iterator[None]:
        running = self._thread.submit(self._generate, prompt, 1)
        time.sleep(CANCEL_AFTER_SECONDS)
        yield
        running.result()

    def close(self) -> None:
        self._llama.close()


class CachingLlama(Llama):
    """Only `create_completion` uses a `LlamaDiskCache`. Saving is left out of the time."""

    def __init__(self, model: Path, threads: int, options: dict[str, Any], folder: Path) -> None:
        from llama_cpp.llama_cache import LlamaDiskCache

        super().__init__(model, threads, options)
        self._llama.set_cache(LlamaDiskCache(str(folder), capacity_bytes=8 << 30))
        self._stream: Iterator[object] = iter(())
        evaluate = self._llama.eval

        def counting(tokens: list[int]) -> None:
            self.computed += len(tokens)
            evaluate(tokens)

        self._llama.eval = counting

    def _generate(self, prompt: list[int], count: int) -> list[int]:
        self._stream = self._llama.create_completion(
            prompt, max_tokens=count, temperature=0, stream=True
        )
        next(self._stream)
        return []

    def close(self) -> None:
        self._thread.submit(list, self._stream).result()
        super().close()


class Server:
    """llama-server, or a fork of it, on a loopback port."""

    def __init__(
        self, binary: Path, model: Path, threads: int, flags: list[str], *, erases: bool = True
    ) -> None:
        self._erases = erases
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        command = [str(binary), "-m", str(model), "-t", str(threads), "-tb", str(threads)]
        command += ["--host", "127.0.0.1", "--port", str(self._port)]
        command += ["--slot-save-path", f"{self._folder.name}/", *flags]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                stdout=log,
                stderr=log,
                cwd=self._folder.name,
                env={**os.environ, "LD_LIBRARY_PATH": str(binary.parent)},
            )
        self.computed = 0
        self._slots = self._wait_until_up()
        # With a slot for each caller, callers name theirs, which spares the server a search.
        self._pins = self._slots >= CALLERS

    def generate(
        self, prompt: list[int], count: int, *, caller: int = 0, stream: bool = False
    ) -> list[int]:
        body = _completion(prompt, count, stream=stream, id_slot=caller if self._pins else -1)
        with contextlib.closing(self._send("/completion", body)) as connection:
            lines = [line for line in connection.getresponse() if line.strip()]
        reply = json.loads(lines[-1].removeprefix(b"data:"))
        if "invalid UTF-8" in str(reply.get("error")):
            return []  # Random weights write such bytes. The work is done, but cannot be reported.
        if "timings" not in reply:
            raise RuntimeError(f"The server answered: {reply}")
        self.computed += reply["timings"]["prompt_n"]
        _expect(reply["timings"]["predicted_n"], count)
        return list(reply.get("tokens", ()))

    def forget(self) -> None:
        for slot in range(self._slots):
            if self._erases:
                self._call(f"/slots/{slot}?action=erase", {})
            else:  # The fork sometimes never answers that, so its slots are overwritten.
                self.generate([5, 6, 7], 1, caller=slot)

    def share(self, prefix: list[int]) -> None:
        self.generate(prefix, 1)
        self.save()
        for slot in range(1, self._slots):
            self.restore(slot)

    def save(self) -> None:
        self._call("/slots/0?action=save", {"filename": "prefix"})

    def restore(self, slot: int) -> None:
        self._call(f"/slots/{slot}?action=restore", {"filename": "prefix"})

    @contextlib.contextmanager
    def abandoned(self, prompt: list[int]) -> Iterator[None]:
        connection = self._send("/completion", _completion(prompt, 1, stream=True))
        time.sleep(CANCEL_AFTER_SECONDS)
        connection.close()
        yield
        while any(slot["is_processing"] for slot in self._call("/slots")):
            time.sleep(0.1)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    def _wait_until_up(self) -> int:
        for _ in range(1200):
            if self._process.poll() is not None:
                break
            with contextlib.suppress(OSError, RuntimeError):
                self._call("/health")
                return len(self._call("/slots"))
            time.sleep(0.1)
        log = self._log.read_text(errors="replace")[-2000:]
        self.close()
        raise RuntimeError(f"The server did not start:\n{log}")

    def _send(self, path: str, body: dict[str, Any] | None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=200)
        connection.request(
            "GET" if body is None else "POST", path, None if body is None else json.dumps(body)
        )
        return connection

    def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with contextlib.closing(self._send(path, body)) as connection:
            response = connection.getresponse()
            text = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {text!r}")
        return json.loads(text)


def _completion(prompt: list[int], count: int, **fields: Any) -> dict[str, Any]:
    greedy = {"temperature": 0, "top_k": 1, "ignore_eos": True, "cache_prompt": True}
    return {"prompt": prompt, "n_predict": count, "return_tokens": True, **greedy, **fields}
