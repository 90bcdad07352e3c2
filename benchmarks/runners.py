"""One interface to llamakv, llama-server and `llama_cpp.Llama`: token ids in, a reply out."""

import contextlib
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


def expect(generated: int, count: int) -> None:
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
        expect(usage.completion_tokens, count)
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
