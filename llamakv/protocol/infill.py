"""llama-server's `/infill`, which editors call to complete code at the cursor."""

from llamakv.core.events import Event, Text, ToolCallDelta
from llamakv.core.results import Result
from llamakv.protocol.failures import WireError
from llamakv.protocol.fields import Fields
from llamakv.protocol.job import Job, Json, PromptProgress, Writer, data
from llamakv.protocol.sampling import put, read_limit, read_options


def read_infill(body: Fields, model: str) -> tuple[Job, Writer]:
    options = read_options(body, chat=False)
    read_limit(body, options, "max_tokens")
    if options.get("max_tokens") == 0:  # It warms the cache. llama-server samples one token too.
        options["max_tokens"] = 1
    extras = body.each("input_extra", body.take("input_extra", list, []))
    files = [(extra.take("filename", str, "tmp"), extra.need("text", str)) for extra in extras]
    # Source code that spells a special token is still text.
    put(options, suffix=body.need("input_suffix", str), files=files or None, parse_special=False)
    job = Job(
        prompts=[body.need("input_prefix", str) + body.take("prompt", str, "")],
        options=options,
        chat=False,
        stream=body.take("stream", bool, False),
        wants_progress=body.take("return_progress", bool, False),
    )
    return job, _InfillWriter(model, body.take("return_tokens", bool, False))


class _InfillWriter(Writer):
    def __init__(self, model: str, returns_tokens: bool) -> None:
        self._model = model
        self._returns_tokens = returns_tokens

    def whole(self, results: list[Result]) -> Json:
        (result,) = results
        tokens = result.token_ids if self._returns_tokens else []
        return self._last(result) | {"content": result.text, "tokens": tokens}

    def start(self) -> str:
        return ""

    def progress(self, index: int, progress: PromptProgress) -> str:
        return data(_piece(Text("")) | progress.shape())

    def keep_alive(self) -> str:
        return data(_piece(Text("")))

    def event(self, index: int, event: Event | ToolCallDelta) -> str:
        return data(_piece(event)) if isinstance(event, Text) else ""

    def end(self, results: list[Result]) -> str:
        return data(self._last(results[0]))

    def fail(self, error: WireError) -> str:
        return data(error.openai())

    def _last(self, result: Result) -> Json:
        usage = result.usage
        ended = "eos" if result.finish_reason == "stop" else "limit"
        return _piece(Text("")) | {
            "stop": True,
            "model": self._model,
            "stop_type": ended if result.stop_string is None else "word",
            "stopping_word": result.stop_string or "",
            "truncated": False,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_predicted": usage.completion_tokens,
            "tokens_cached": usage.cached_tokens,
            "timings": _timings(result),
        }


def _piece(text: Text) -> Json:
    return {"index": 0, "content": text.text, "tokens": text.token_ids, "stop": False}


def _timings(result: Result) -> Json:
    usage, timings = result.usage, result.timings
    first = timings.total if timings.first_token is None else timings.first_token
    computed = usage.prompt_tokens - usage.cached_tokens
    reading = first - timings.queued
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": 1000 * reading,
        "prompt_per_second": computed / reading if reading > 0 else 0.0,
        "predicted_n": usage.completion_tokens,
        "predicted_ms": 1000 * (timings.total - first),
        "predicted_per_second": timings.tokens_per_second or 0.0,
    }
