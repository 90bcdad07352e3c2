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
    result: Messages = []
    opening = True  # Only system messages have come so far.
    converted = False  # The last message is a user's that was a system's.
    for message in messages:
        role, last = message["role"], result[-1]["role"] if result else None
        opening = opening and role in SYSTEM
        joins = converted and role == "user"
        converted = False
        if role in SYSTEM and opening:
            joins = last is not None and ("one system" in limits or "no system" in limits)
            if "no system" in limits:
                message, converted = {**message, "role": "user"}, True
        elif role in SYSTEM and ("system first" in limits or "no system" in limits):
            # As a turn of its own after a result, it would make templates drop earlier reasoning.
            message = {"role": "user", "content": f"System: {message['content']}"}
            joins = last in ("user", "tool")
            converted = not joins or last == "user"
        elif role == "tool" and "call first" in limits and not _follows_call(result):
            message = {"role": "user", "content": f"Tool result: {message['content']}"}
            joins = last == "user"
        elif role == last == "user":
            joins = joins or "users apart" in limits
        elif role == last == "assistant" and "tool_calls" not in result[-1]:
            joins = "assistants apart" in limits
        elif role == "assistant" and "user first" in limits and _only_system(result):
            result.append(_FILLER)
        result.append(_joined(result.pop(), message) if joins else message)
    if "user first" in limits and _only_system(result):
        result.append(_FILLER)
    return result


def _only_system(messages: Messages) -> bool:
    return all(message["role"] in SYSTEM for message in messages)


def _follows_call(messages: Messages) -> bool:
    last = next((message for message in reversed(messages) if message["role"] != "tool"), {})
    return "tool_calls" in last


def _joined(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    joined = second | first
    for key in ("content", "reasoning_content"):
        if key in joined:
            joined[key] = "\n\n".join(filter(None, (first.get(key), second.get(key))))
    return joined
