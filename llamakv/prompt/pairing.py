"""Pair tools' results with their calls.

Most templates write no ids, so a model can match a result to its call only by position.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from llamakv.prompt.template.generic import Messages

Call = dict[str, Any]

_NO_RESULT = "No result yet."


def in_calls_order(messages: Messages) -> Messages:
    ordered: Messages = []
    for before, placed in _rounds(messages):
        ordered += [*before, *(result for _, result in placed)]
    return ordered


def paired(messages: Messages) -> Messages:
    """Ordered messages, with ids that tell the calls apart, and no gap before a result."""
    whole: Messages = []
    for before, placed in _rounds(messages):
        whole += before
        calls = before[-1].get("tool_calls", []) if before else []
        if len({call.get("id", "") for call in calls}) < len(calls):
            calls = [{**call, "id": f"call_{n}"} for n, call in enumerate(calls)]
            whole[-1] = {**whole[-1], "tool_calls": calls}
        due = 0
        for place, result in placed:
            if place == len(calls):
                whole.append(result)
                continue
            whole += [
                {"role": "tool", "tool_call_id": call.get("id", ""), "content": _NO_RESULT}
                for call in calls[due:place]
            ]
            whole.append(result | {"tool_call_id": calls[place].get("id", "")})
            due = place + 1
    return whole


def _rounds(messages: Messages) -> Iterator[tuple[Messages, list[tuple[int, dict[str, Any]]]]]:
    """Each run of other messages, and the results after it, with and by their calls' places."""
    before: Messages = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results:
            places = _places(before[-1].get("tool_calls", []) if before else [], run)
            yield before, sorted(zip(places, run, strict=True), key=lambda pair: pair[0])
        before = [] if are_results else run
    yield before, []


def _places(calls: list[Call], results: Messages) -> list[int]:
    """By id, or else by the tool's name, or else in order.

    If some result is for none of these calls, all are placed after them, and stay as they came.
    """
    places: dict[int, int] = {}

    def match(signs: Sequence[object], key: str) -> None:
        free: dict[object, list[int]] = {}
        for place in sorted(set(range(len(calls))).difference(places.values()), reverse=True):
            free.setdefault(signs[place], []).append(place)
        for n, result in enumerate(results):
            if n not in places and isinstance(sign := result.get(key), str) and free.get(sign):
                places[n] = free[sign].pop()

    match([call.get("id") or None for call in calls], "tool_call_id")
    with_ids = sum(bool(result.get("tool_call_id")) for result in results)
    if len(results) > len(calls) or with_ids > len(places):
        return [len(calls)] * len(results)
    match([call["function"]["name"] for call in calls], "name")
    rest = iter(sorted(set(range(len(calls))).difference(places.values())))
    return [places[n] if n in places else next(rest) for n in range(len(results))]
