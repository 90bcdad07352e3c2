"""Our own `/score` and `/classify`: their requests, and their answers in both directions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llamakv.core.results import Logprob, Usage
from llamakv.core.scores import Score, Verdict
from llamakv.protocol.fields import Fields, Kind
from llamakv.protocol.job import Job, Json, Writer, finite
from llamakv.protocol.sampling import put, read_options

_OPTIONS: dict[str, Kind] = {
    "system": str,
    "thinking": bool,
    "continue_final_message": bool,
    "tools": list,
    "top_logprobs": int,
    "add_bos": bool,
    "parse_special": bool,
}


@dataclass(frozen=True, slots=True)
class ScoreWriter(Writer):
    """The answer's maker. It holds the continuations or the labels."""

    model: str
    given: list[Any]

    def answer(self, parsed: list[Score] | Verdict, usage: Usage) -> Json:
        if isinstance(parsed, Verdict):
            body: Json = {"label": parsed.label, "probabilities": parsed.probabilities}
        else:
            body = {"scores": [_score_shape(score) for score in parsed]}
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "total_tokens": usage.prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        return {"model": self.model, **body, "usage": counts}


def read_scoring(body: Fields, model: str, field: str) -> tuple[Job, ScoreWriter]:
    """`field` is `continuations` or `labels`."""
    options = read_options(body)
    put(options, **{name: body.take(name, kind) for name, kind in _OPTIONS.items()})
    if chat := "messages" in body.left:
        body.refuse("prompt", "Send prompt or messages, and not both.")
        prompt = body.need("messages", list)
    else:
        prompt = body.need("prompt", (str, list))
    job = Job(prompts=[prompt], options=options, chat=chat)
    return job, ScoreWriter(model, body.need(field, list))


def scores_of(answer: Mapping[str, Any]) -> list[Score]:
    """For a client: what `/score` has answered."""
    return [Score([*map(_entry_of, score["logprobs"])]) for score in answer["scores"]]


def verdict_of(answer: Mapping[str, Any]) -> Verdict:
    """For a client: what `/classify` has answered."""
    return Verdict(answer["label"], dict(answer["probabilities"]))


def _score_shape(score: Score) -> Json:
    return {
        "logprob": sum(map(finite, score.logprobs)),
        "token_ids": score.token_ids,
        "logprobs": [*map(_entry_shape, score.logprobs)],
    }


def _entry_shape(entry: Logprob) -> Json:
    shape = {"token_id": entry.token_id, "token": entry.token, "logprob": finite(entry)}
    top = [*map(_entry_shape, entry.top_logprobs)]
    return shape | {"bytes": list(entry.bytes)} | ({"top_logprobs": top} if top else {})


def _entry_of(shape: Mapping[str, Any]) -> Logprob:
    top = tuple(map(_entry_of, shape.get("top_logprobs", ())))
    return Logprob(shape["token_id"], shape["token"], shape["logprob"], top, bytes(shape["bytes"]))
