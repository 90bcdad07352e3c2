"""A scripted answer as the scores or the verdict that were asked for."""

import json
from collections.abc import Sequence
from typing import Any

from llamakv.core.results import Logprob
from llamakv.core.scores import Score, Verdict
from llamakv.prompt.scored import ScoredInput
from llamakv.testing.script import Part
from llamakv.testing.words import Words


def scripted_scores(
    parts: Sequence[Part], scored: ScoredInput, words: Words
) -> tuple[list[Part], list[Score] | Verdict | None]:
    """The parts to play, of which the only text is a verdict's label, and the result's `parsed`."""
    rest: list[Part] = [part for part in parts if not isinstance(part, str)]
    if rest and len(rest) == len(parts):  # It fails, or waits to be ended.
        return rest, None
    text = "".join(part for part in parts if isinstance(part, str))
    if not scored.classifies:
        return rest, _scores(text, scored.continuations, words)
    verdict = _verdict(text, list(map(str, scored.continuations)))
    return [*rest, verdict.label], verdict


def _verdict(text: str, labels: list[str]) -> Verdict:
    given = {text: 1} if text in labels else _value(text)
    fits = isinstance(given, dict) and given.keys() <= set(labels) and _are_numbers(given.values())
    if not (fits and min(given.values(), default=0) >= 0 and (total := sum(given.values()))):
        raise AssertionError(
            f"The script says {text!r:.80}. Give one of {labels}, or a dict of their probabilities."
        )
    shares = {label: given.get(label, 0) / total for label in labels}
    return Verdict(max(labels, key=shares.__getitem__), shares)


def _scores(text: str, continuations: Sequence[str | list[int]], words: Words) -> list[Score]:
    given = _value(text)
    if not (isinstance(given, list) and len(given) == len(continuations) and _are_numbers(given)):
        raise AssertionError(
            f"The script says {text!r:.80}. Give a Value with {len(continuations)} "
            "log-probabilities, one for each continuation."
        )
    scores = []
    for logprob, continuation in zip(given, continuations, strict=True):
        ids = words.encode(continuation)
        # The first token bears it all, so that the sum is exactly what the script says.
        shares = zip(ids, [float(logprob), *[0.0] * len(ids)], strict=False)
        scores.append(Score([Logprob(token, words.decode([token]), p) for token, p in shares]))
    return scores


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _are_numbers(values: Any) -> bool:
    return all(isinstance(value, int | float) for value in values)
