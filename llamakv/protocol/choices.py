"""What chat completions and text completions share: several choices, chunks and usage."""

import time
from dataclasses import dataclass

from llamakv.core.results import Result
from llamakv.protocol.failures import WireError
from llamakv.protocol.fields import Fields
from llamakv.protocol.job import Job, Json, PromptProgress, Writer, data, dumps, new_id

MAX_CHOICES = 128


@dataclass(frozen=True, slots=True)
class Extras:
    """What a caller wants to be told, beside the text."""

    usage: bool
    token_ids: bool
    tokens_as_ids: bool


def read_extras(body: Fields) -> Extras:
    streaming = body.child("stream_options")
    streaming.ignore("include_obfuscation", "continuous_usage_stats")
    return Extras(
        usage=streaming.take("include_usage", bool, False),
        token_ids=body.take("return_token_ids", bool, False),
        tokens_as_ids=body.take("return_tokens_as_token_ids", bool, False),
    )


def read_n(body: Fields, prompts: int = 1) -> int:
    n: int = body.take("n", int, 1)
    if not 1 <= n * prompts <= MAX_CHOICES:
        raise body.error("n", f"asks for {n * prompts} choices in all. Ask for 1 to {MAX_CHOICES}.")
    return n


def finish_reason(result: Result) -> str:
    return "length" if result.finish_reason == "cancelled" else result.finish_reason


class ChoiceWriter(Writer):
    """What OpenAI's chat and text completions have in common."""

    def __init__(self, job: Job, extras: Extras, model: str, prefix: str, kind: str) -> None:
        self._job = job
        self._extras = extras
        self._head = {
            "id": new_id(prefix),
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        # Every chunk starts alike, so a token costs one escaped string and one concatenation.
        usage = ',"usage":null' if extras.usage else ""
        self._opening = f'data: {dumps(self._head)[:-1]}{usage},"choices":['

    def progress(self, index: int, progress: PromptProgress) -> str:
        return data({**self._head, "choices": [self._blank(index)], **progress.shape()})

    def keep_alive(self) -> str:
        return self._chunk(self._blank(0))

    def end(self, results: list[Result]) -> str:
        usage = {**self._head, "choices": [], "usage": self._usage(results)}
        return (data(usage) if self._extras.usage else "") + "data: [DONE]\n\n"

    def fail(self, error: WireError) -> str:
        return data(error.openai())

    def _blank(self, index: int) -> Json:
        """A chunk's choice that adds nothing."""
        raise NotImplementedError

    def _chunk(self, choice: Json) -> str:
        return f"{self._opening}{dumps(choice)}]}}\n\n"

    def _usage(self, results: list[Result]) -> Json:
        """A prompt counts once, and as cached only so far as none of its choices computed it."""
        usages = [result.usage for result in results]
        n = self._job.n
        groups = [usages[start : start + n] for start in range(0, len(usages), n)]
        prompt = sum(group[0].prompt_tokens for group in groups)
        cached = sum(min(usage.cached_tokens for usage in group) for group in groups)
        completion = sum(usage.completion_tokens for usage in usages)
        reasoning = sum(usage.reasoning_tokens for usage in usages)
        dropped = sum(usage.dropped_tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
            **({"dropped_tokens": dropped} if dropped else {}),
        }
