"""Rearrange a history into the roles that a template takes, with every text kept in its place.

Each message is changed by what comes before it alone, so a longer history keeps the prefix.
"""

from collections.abc import Callable, Collection
from typing import Any

from llamakv.prompt.template.generic import Messages

SYSTEM = ("system", "developer")
_FILLER = {"role": "user", "content": "..."}

Render = Callable[[Messages], str | None]
"""The text of a history, or None if the template refuses it."""

_TRIALS = {
    "one system": ["system system user", "system developer user"],
    "system first": [
        "user assistant system user",
        "system user assistant user system",
        "system user assistant developer user",
    ],
    "users apart": ["user user"],
    "assistants apart": ["user assistant assistant user"],
    "user first": ["assistant user", "system assistant user", "system"],
    "call first": ["user tool", "user assistant tool"],
}
"""For each limit that a template may have, the histories that it would break."""


def is_regular(messages: Messages) -> bool:
    """Whether any template with a system role takes it as it is."""
    return arranged(messages, _TRIALS.keys()) == messages


def find_limits(render: Render, known: set[str], *, knows_developer: bool) -> set[str]:
    """A template has a limit if it refuses, loses or moves a text, and does not once adapted."""
    limits = set(known)

    def shows(roles: str, assumed: set[str]) -> bool:
        names = (roles if knows_developer else roles.replace("developer", "system")).split()
        messages = [{"role": role, "content": f"Qz{n}x"} for n, role in enumerate(names)]
        text = render(arranged(messages, assumed)) or ""
        places = [text.find(message["content"]) for message in messages]
        later = places[names[0] == "system" :]  # Mistral's templates move the first on purpose.
        return -1 not in places and later == sorted(later)

    for limit, histories in _TRIALS.items():
        broken = [roles for roles in histories if not shows(roles, limits)]
        if any(shows(roles, limits | _TRIALS.keys()) for roles in broken):
            limits.add(limit)
    return limits


def arranged(messages: Messages, limits: Collection[str]) -> Messages:
    if "no system" in limits:
        limits = {*limits, "one system", "system first"}
    turns: list[Messages] = []  # Each becomes one message, with the role of its first.
    opening = True  # Only system messages have come so far.
    unfinished = False  # The last turn is a user's that so far ends in a system's text.
    called = False  # Only results have come since a call.
    for message in messages:
        role, last = message["role"], turns[-1][0]["role"] if turns else None
        opening = opening and role in SYSTEM
        joins, unfinished = unfinished and role == "user", False
        if opening:
            joins = last is not None and "one system" in limits
            if "no system" in limits:
                message, unfinished = {**message, "role": "user"}, True
        elif role in SYSTEM and "system first" in limits:
            # As a turn of its own after a result, it would make templates drop earlier reasoning.
            message = {"role": "user", "content": f"System: {message['content']}"}
            joins, unfinished = last in ("user", "tool"), last != "tool"
        elif role == "tool" and not called and "call first" in limits:
            message = {"role": "user", "content": f"Tool result: {message['content']}"}
            joins, unfinished = last == "user", True
        elif role == last == "user":
            joins = joins or "users apart" in limits
        elif role == last == "assistant":
            joins = not called and "assistants apart" in limits
        elif role == "assistant" and "user first" in limits and _only_system(turns):
            turns.append([_FILLER])
        if not joins:
            turns.append([])
        turns[-1].append(message)
        called = "tool_calls" in message or (called and turns[-1][0]["role"] == "tool")
    if "user first" in limits and _only_system(turns):
        turns.append([_FILLER])
    return [_joined(turn) for turn in turns]


def _only_system(turns: list[Messages]) -> bool:
    return all(turn[0]["role"] in SYSTEM for turn in turns)


def _joined(turn: Messages) -> dict[str, Any]:
    if len(turn) == 1:
        return turn[0]
    joined = turn[-1] | turn[0]
    for key in ("content", "reasoning_content"):
        if any(key in message for message in turn):
            joined[key] = "\n\n".join(filter(None, (message.get(key) for message in turn)))
    return joined
