"""Say a reasoning effort in a template's own variable, and as a level that it has."""

import re
from collections.abc import Callable, Mapping
from typing import Any

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL = ("low", "medium", "high")
"""For a template that repeats whatever it is given."""
_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_NONSENSE = "qzlevel"

Render = Callable[[Mapping[str, Any]], str | None]
"""A question's prompt with these variables, or None if the template refuses them."""


def effort_variables(level: str, source: str, render: Render) -> dict[str, Any]:
    """What to set for `reasoning_effort=level`. A level that is no common name stays as it is."""
    variable = next((name for name in _VARIABLES if name in source), None)
    if variable is None:
        return {}
    if level not in _LEVELS:
        return {variable: level}
    named = set(re.findall(r"""(?<=["'])\w+(?=["'])""", source))
    if level == "none" and "no_think" in named:
        return {variable: "no_think"}
    unknown = render({variable: _NONSENSE})
    if unknown is not None and _NONSENSE in unknown:
        named.update(_USUAL)
    rank = _LEVELS.index(level)
    ranks = [
        n
        for n, name in enumerate(_LEVELS)
        if name in named and (n or not rank) and render({variable: name}) is not None
    ]
    # A template that ignores other levels may name only those above its default.
    ignores = unknown is not None and _NONSENSE not in unknown
    if not ranks or (ignores and rank < ranks[0]):
        return {variable: level}
    return {variable: _LEVELS[min(ranks, key=lambda n: (abs(n - rank), -n))]}
