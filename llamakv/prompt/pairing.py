"""Pair tools' results with their calls.

Most templates write no ids, so a model can match a result to its call only by position.
"""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from llamakv.prompt.template.generic import Messages

Call = dict[str, Any]

_NO_RESULT = "No result."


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
        given = calls = before[-1].get("tool_calls", []) if before else []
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
            is_own = result.get("tool_call_id", "") in ("", given[place].get("id"))
            whole.append(
                result | {"tool_call_id": calls[place].get("id", "")} if is_own else result
            )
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
    """By id, or else by the tool's name, or else in order. A result too many goes last."""
    signs: list[tuple[Callable[[Call], object], str]] = [
        (lambda call: call.get("id") or None, "tool_call_id"),
        (lambda call: call["function"]["name"], "name"),
    ]
    places = [len(calls)] * len(results)
    for sign_of, key in signs:
        taken = set(places)
        free: dict[object, list[int]] = {}
        for place in reversed(range(len(calls))):
            if place not in taken:
                free.setdefault(sign_of(calls[place]), []).append(place)
        for n, result in enumerate(results):
            sign = result.get(key)
            if places[n] == len(calls) and isinstance(sign, str) and free.get(sign):
                places[n] = free[sign].pop()
    rest = iter(sorted(set(range(len(calls))).difference(places)))
    return [next(rest, place) if place == len(calls) else place for place in places]
