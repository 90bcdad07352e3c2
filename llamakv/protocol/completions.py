"""OpenAI's text completions."""

from collections import Counter
from collections.abc import Sequence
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
    body.refuse("echo", "Prompts are neither repeated nor scored.", unless=[False])
    job = Job(
        prompts=prompts,
        options=options,
        chat=False,
        n=n,
        stream=body.take("stream", bool, False),
        wants_prompt_ids=extras.token_ids,
        wants_progress=body.take("return_progress", bool, False),
    )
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
        lengths = (len(entry.token) for entry in entries)
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
        return {
            "tokens": [token_name(entry, as_ids) for entry in entries],
            "token_logprobs": [finite(entry) for entry in entries],
            "top_logprobs": [
                {token_name(other, as_ids): finite(other) for other in (*entry.top_logprobs, entry)}
                for entry in entries
            ],
            "text_offset": offsets,
        }
