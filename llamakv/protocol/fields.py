"""Read a JSON body field by field, so that whatever has no effect can be named."""

import json
import re
from collections.abc import Collection
from typing import Any

from pydantic_core import from_json

from llamakv.core.errors import DEEPEST, too_deep
from llamakv.protocol.failures import WireError

MAX_BYTES = 32 << 20
MAX_CONTAINERS = 100_000
"""Objects and lists. The event loop walks each of them, and no stream moves meanwhile."""

_INDEX = re.compile(r"\[\d+]")

Kind = type | tuple[type, ...]
_KINDS = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def parse_json(text: bytes | bytearray | str, what: str = "The body") -> Any:
    try:
        value = _decoded(text)
    except ValueError as error:
        deep = "recursion limit" in str(error)
        raise WireError(
            400, str(too_deep(what)) if deep else f"{what} is not valid JSON: {error}."
        ) from None
    level = [[value]]
    count = 0
    for _ in range(DEEPEST + 1):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in members for item in items if type(item) in (dict, list)]
        if (count := count + len(level)) > MAX_CONTAINERS:
            raise WireError(
                400, f"{what} has over {MAX_CONTAINERS:,} objects and lists. Send less."
            )
        if not level:
            return value
    raise WireError(400, str(too_deep(what)))


def with_whole_characters(text: bytes | bytearray | str) -> str:
    """JSON in which half a character, as bytes or as an escape, has become U+FFFD.

    JavaScript cuts strings by UTF-16 units, so agents that shorten a tool's output send these.
    Text that is not JSON is returned as it is.
    """
    text = text if isinstance(text, str) else text.decode(errors="replace")
    try:
        unescaped = json.dumps(json.loads(text), ensure_ascii=False)
    except (ValueError, RecursionError):
        return text
    return unescaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _decoded(text: bytes | bytearray | str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        # The slower parser is spared a body that has some other fault.
        if not any(word in str(error) for word in ("surrogate", "hex escape", "unicode")):
            raise
        return from_json(with_whole_characters(text), allow_inf_nan=False, cache_strings=False)


class Fields:
    """One JSON object. Reading a field takes it out, and null is the same as leaving it out."""

    def __init__(self, value: object, where: str = "", parent: "Fields | None" = None) -> None:
        if not isinstance(value, dict):
            raise WireError(400, f"{where or 'The body'} must be an object.", param=where or None)
        self.left: dict[str, Any] = {k: item for k, item in value.items() if item is not None}
        self._where = where
        self._children: list[Fields] = []
        self._skipped: dict[str, WireError] = {} if parent is None else parent._skipped
        """For the whole body: what has been left out, with the error of a strict server."""

    def path(self, name: str) -> str:
        return f"{self._where}.{name}" if self._where else name

    def error(self, name: str, problem: str) -> WireError:
        return WireError(400, f"{self.path(name)} {problem}", param=self.path(name))

    def take(self, name: str, kind: Kind, default: Any = None) -> Any:
        if (value := self.left.pop(name, None)) is None:
            return default
        kinds = kind if isinstance(kind, tuple) else (kind,)
        if type(value) in kinds or (float in kinds and type(value) is int):
            return value
        if int in kinds and type(value) is float and value.is_integer():  # As in JSON Schema.
            return int(value)
        wanted = " or ".join(_KINDS[each] for each in kinds)
        raise self.error(name, f"must be {wanted}, not {_KINDS[type(value)]}.")

    def need(self, name: str, kind: Kind) -> Any:
        if name not in self.left:
            raise self.error(name, "is missing. It is required.")
        return self.take(name, kind)

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        value: str = self.need(name, str) if default is None else self.take(name, str, default)
        if value not in choices and value != default:
            raise self.error(name, f"{value!r:.60} is not supported. Use {', '.join(choices)}.")
        return value

    def child(self, name: str) -> "Fields":
        """An object whose unread fields count as unknown too. A missing one is empty."""
        return self.adopt(self.left.pop(name, {}), name)

    def adopt(self, value: object, name: str) -> "Fields":
        self._children.append(Fields(value, self.path(name), self))
        return self._children[-1]

    def each(self, name: str, values: list[Any]) -> list["Fields"]:
        """Parts of a history. Clients echo replies with notes of their own, so these may stay."""
        where = self.path(name)
        return [Fields(value, f"{where}[{n}]", self) for n, value in enumerate(values)]

    def ignore(self, *names: str) -> None:
        """For fields that cannot change the answer."""
        for name in names:
            self.left.pop(name, None)

    def refuse(
        self, name: str, fix: str = "Leave it out.", *, unless: Collection[Any] = ()
    ) -> None:
        """For a field that would change the answer, except with the values in `unless`."""
        if (value := self.left.pop(name, None)) is not None and value not in unless:
            raise self.error(name, f"{value!r:.60} is not supported. {fix}")

    def hint(self, name: str, fix: str = "Leave it out.", *, unless: Collection[Any] = ()) -> None:
        """For a field without which the answer is still a right one. It is ignored, by name."""
        try:
            self.refuse(name, fix, unless=unless)
        except WireError as error:
            self._skipped.setdefault(self.path(name), error)

    def skip_by_type(self, within: str, fix: str) -> None:
        """Leave this whole tool, item or block out. It is named `within`, a dot and its type."""
        kind = self.need("type", str)
        self.left.clear()
        self._skipped.setdefault(
            f"{within}.{kind}", self.error("type", f"{kind!r:.60} is not supported. {fix}")
        )

    def ignored(self) -> list[str]:
        """The names of the hints, the skipped parts and the unknown fields, without indices."""
        names = (_INDEX.sub("", name) for name in (*self._skipped, *self._unknown()))
        return list(dict.fromkeys(names))

    def refuse_ignored(self) -> None:
        for error in self._skipped.values():
            raise error
        if unknown := self._unknown():
            names = ", ".join(f"{name!r:.80}" for name in unknown[:8])
            raise WireError(
                422,
                f"Unknown field {names}. Remove it, or start the server without --strict.",
                param=unknown[0][:80],
                code="unknown_parameter",
            )

    def _unknown(self) -> list[str]:
        nested = (name for child in self._children for name in child._unknown())
        return [*map(self.path, self.left), *nested]
