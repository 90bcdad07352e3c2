"""OpenAI's text completions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from llamakv.core.events import Done, Event, Text, ToolCallDelta
from llamakv.core.results import Logprob, Result
from llamakv.protocol.choices import ChoiceWriter, Extras, finish_reason, read_extras, read_n
from llamakv.protocol.fields import Fields
from llamakv.protocol.job import Job, Json, Writer, dumps, finite, token_name
from llamakv.protocol.sampling import (
    ignore_openai_bookkeeping,
    put,
    read_format,
    read_limit,
    read_options,
)


@dataclass(frozen=True, slots=True)
class Echo:
    """A prompt, as it is repeated before its completions."""

    text: str
    logprobs: list[Logprob] | None = None
    """For each of its tokens. Nothing comes before the first, whose number means nothing."""


def read_completion(body: Fields, model: str) -> tuple[Job, Writer]:
    given = body.need("prompt", (str, list))
    several = isinstance(given, list) and given and all(type(p) in (str, list) for p in given)
    prompts = given if several else [given]
    if any(type(token) is not int for p in prompts if isinstance(p, list) for token in p):
        raise body.error("prompt", "must be text, token ids, or a list of either.")

    options = read_options(body, chat=False)
    extras = read_extras(body)
    read_limit(body, options, "max_tokens")
    put(options, suffix=body.take("suffix", str) or None, **read_tokenizing(body))
    if (top := body.take("logprobs", int)) is not None:
        put(options, logprobs=True, top_logprobs=top)
    read_format(body.child("response_format"), options, nested=True)
    n = read_n(body, len(prompts))

    ignore_openai_bookkeeping(body)
    body.refuse("best_of", "Use n, and choose by logprobs.", unless=[1, n])
    echoes = body.take("echo", bool, False)
    if echoes and "suffix" in options:
        raise body.error("echo", "cannot repeat a prompt that has a suffix. Leave one out.")
    if only_echoes := echoes and options.get("max_tokens") == 0:
        options["max_tokens"] = 1  # The request is checked like any other, and its token left out.
    job = Job(
        prompts=prompts,
        options=options,
        chat=False,
        n=n,
        stream=body.take("stream", bool, False),
        wants_prompt_ids=extras.token_ids,
        wants_progress=body.take("return_progress", bool, False),
    )
    if echoes:
        return job, EchoWriter(job, extras, model, only_echoes)
    return job, _CompletionWriter(job, extras, model)


def read_tokenizing(body: Fields) -> Json:
    """How text becomes tokens. vLLM has its own name for `add_bos`."""
    add_bos = body.take("add_bos", bool, body.take("add_special_tokens", bool, True))
    return {"add_bos": add_bos, "parse_special": body.take("parse_special", bool, True)}


class _CompletionWriter(ChoiceWriter):
    def __init__(self, job: Job, extras: Extras, model: str) -> None:
        super().__init__(job, extras, model, "cmpl-", "text_completion")
        self._offsets: Counter[int] = Counter()
        self._begun: set[int] = set()

    def whole(self, results: list[Result]) -> Json:
        choices = [
            self._choice(index, result.text, result.token_ids, result.logprobs)
            | {"finish_reason": finish_reason(result)}
            for index, result in enumerate(results)
        ]
        return {**self._head, "choices": choices, "usage": self._usage(results)}

    def start(self) -> str:
        return ""

    def event(self, index: int, event: Event | ToolCallDelta) -> str:
        if isinstance(event, Done):
            reason = finish_reason(event.result)
            return self._chunk(self._choice(index, "", (), None) | {"finish_reason": reason})
        if not isinstance(event, Text):
            return ""
        if event.logprobs is None and not self._extras.token_ids:
            return event.text and (
                f'{self._opening}{{"index":{index},"text":{dumps(event.text)},'
                '"logprobs":null,"finish_reason":null}]}\n\n'
            )
        return self._chunk(self._choice(index, event.text, event.token_ids, event.logprobs))

    def _blank(self, index: int) -> Json:
        return {"index": index, "text": "", "logprobs": None, "finish_reason": None}

    def _choice(
        self, index: int, text: str, ids: Sequence[int], logprobs: Sequence[Logprob] | None
    ) -> Json:
        shaped = None if logprobs is None else self._logprobs(index, logprobs)
        choice: Json = {"index": index, "text": text, "logprobs": shaped, "finish_reason": None}
        if self._extras.token_ids:
            choice["token_ids"] = ids
            if index not in self._begun:
                choice["prompt_token_ids"] = self.prompt_ids[index // self._job.n]
                self._begun.add(index)
        return choice

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        as_ids = self._extras.tokens_as_ids
        lengths = map(_characters, entries)
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
        return {
            "tokens": [token_name(entry, as_ids) for entry in entries],
            "token_logprobs": [finite(entry) for entry in entries],
            "top_logprobs": [_alternatives(entry, as_ids) for entry in entries],
            "text_offset": offsets,
        }


class EchoWriter(_CompletionWriter):
    """Puts each prompt before its completions, or with `only_echoes` in their place."""

    echoes: Sequence[Echo] = ()
    """For each prompt. Set before anything is written."""

    def __init__(self, job: Job, extras: Extras, model: str, only_echoes: bool) -> None:
        super().__init__(job, extras, model)
        self._only_echoes = only_echoes

    def whole(self, results: list[Result]) -> Json:
        echoed = [self._echo(index) for index in range(len(results))]
        answer = super().whole([*map(self._shown, results)])
        for echo, choice in zip(echoed, answer["choices"], strict=True):
            choice["text"] = echo["text"] + choice["text"]
            for name, values in (echo["logprobs"] or {}).items():
                choice["logprobs"][name] = values + choice["logprobs"][name]
        answer["choices"] = [a | b for a, b in zip(echoed, answer["choices"], strict=True)]
        return answer

    def start(self) -> str:
        choices = range(len(self.echoes) * self._job.n)
        return "".join(self._chunk(self._echo(index)) for index in choices)

    def event(self, index: int, event: Event | ToolCallDelta) -> str:
        if isinstance(event, Done):
            return super().event(index, Done(self._shown(event.result)))
        return "" if self._only_echoes else super().event(index, event)

    def end(self, results: list[Result]) -> str:
        return super().end([*map(self._shown, results)])

    def _shown(self, result: Result) -> Result:
        if result.logprobs is not None:  # What the reply found cached was computed for the echo.
            result = replace(result, usage=replace(result.usage, cached_tokens=0))
        if not self._only_echoes:
            return result
        return replace(
            result,
            text="",
            token_ids=[],
            logprobs=result.logprobs and [],
            finish_reason="length",
            usage=replace(result.usage, completion_tokens=0),
        )

    def _echo(self, index: int) -> Json:
        echo = self.echoes[index // self._job.n]
        choice = self._choice(index, echo.text, (), echo.logprobs)
        if echo.logprobs:
            shaped = choice["logprobs"]
            shaped["token_logprobs"][0] = shaped["top_logprobs"][0] = None
            shaped["text_offset"] = _offsets(echo.text, echo.logprobs)
        self._offsets[index] = len(echo.text)
        return choice


def _alternatives(entry: Logprob, as_ids: bool) -> dict[str, float]:
    """Parts of characters all have one name, under which the likeliest stays."""
    shaped: dict[str, float] = {}
    for other in (*entry.top_logprobs, entry):
        shaped.setdefault(token_name(other, as_ids), finite(other))
    return shaped


def _characters(entry: Logprob) -> int:
    """How many begin in a token."""
    return sum(byte >> 6 != 2 for byte in entry.bytes)


def _offsets(text: str, entries: Sequence[Logprob]) -> list[int]:
    """Counted from the end, because a start token and its space are not in the text."""
    lengths = list(map(_characters, entries[1:]))
    return [0, *reversed([max(0, len(text) - rest) for rest in accumulate(reversed(lengths))])]
