"""Put a schema in the normal form, from which grammars and parsers are derived.

The form is a small part of draft 2020-12. A node is one of these:

- `{}` for any value, and `False` for none.
- `{"$ref": "#/$defs/<name>"}` alone. Its target is one of the next two.
- `{"anyOf": [...]}` alone, with two or more typed nodes.
- A typed node. It has one `type`, and either an `enum` of that type or the type's own keywords.
  An array always has `items`. An object always has `properties`, `additionalProperties` and
  `required`, which names only properties. A `pattern` is a `Pattern.whole`.

What the form cannot say is left out, so it allows more values, and is listed in `loosened`. It
allows fewer in one way: an object that lists properties, and is silent about others, has no others.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llamakv.core.json_schema import patterns
from llamakv.core.json_schema.drafts import TYPES, has_type, type_of
from llamakv.core.json_schema.scalars import number_keywords, string_keywords

Node = Any
Parts = list[dict[str, Any]]
"""Schemas that must all hold."""

_MOST_STEPS, _MOST_BRANCHES, _DEEPEST, _MOST_NESTED = 100_000, 512, 48, 32
_MOST_ITEMS, _MOST_PROPERTIES, _MOST_PATTERNS = 1024, 2048, 64
"""llguidance takes time in the square of these."""
_UNENFORCED = (
    "not", "if", "uniqueItems", "contains", "dependentRequired", "dependentSchemas",
    "unevaluatedItems", "unevaluatedProperties",
)  # fmt: skip
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf"}
_NEUTRAL = {"description", "default", "$defs", "then", "else", *_APPLICATORS}


@dataclass(frozen=True, slots=True)
class Normal:
    json: Node
    loosened: tuple[str, ...]


class _TooComplex(Exception):
    pass


def normalize(modern: dict[str, Any], *, forgiving: bool = False) -> Normal:
    """If `forgiving`, a required property that no value fits takes any."""
    return _Normalizer(modern, forgiving).whole()


def any_object() -> dict[str, Any]:
    return {"type": "object", "properties": {}, "required": [], "additionalProperties": {}}


def union(nodes: list[Node], definitions: dict[str, Node]) -> Node:
    """The node that allows what any of these does."""
    distinct = list({repr(node): node for node in nodes if node is not False}.values())
    if len(distinct) < 2:
        return distinct[0] if distinct else False
    targets = [definitions.get(_name(node), {}) if "$ref" in node else node for node in distinct]
    if {} in targets:
        return {}
    return {"anyOf": [option for node in targets for option in node.get("anyOf", [node])]}


def nodes(node: Node) -> Iterator[dict[str, Any]]:
    """It, and all the nodes inside it."""
    if not node:
        return
    yield node
    for key in ("properties", "patternProperties", "$defs"):
        for inner in node.get(key, {}).values():
            yield from nodes(inner)
    lists = (*node.get("anyOf", ()), *node.get("prefixItems", ()))
    for inner in (*lists, node.get("items"), node.get("additionalProperties")):
        yield from nodes(inner)


def _name(reference: dict[str, Any]) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


class _Normalizer:
    def __init__(self, modern: dict[str, Any], forgiving: bool) -> None:
        self._modern = modern
        self._forgiving = forgiving
        self._definitions: dict[str, Node] = {}
        self._known: dict[tuple[int, ...], Node] = {}
        """By the schemas that it joins, each node that was reached through a reference."""
        self._loosened: dict[str, None] = {}
        self._path: list[str] = []
        self._steps = 0

    def whole(self) -> Normal:
        root = self._node([self._modern])
        if root and "$ref" in root:
            root = self._definitions[_name(root)]
        if root and self._definitions:
            root = {**root, "$defs": self._definitions}
        return Normal(root, tuple(self._loosened))

    def _loosen(self, what: str) -> None:
        self._loosened[f"{what} at {'.'.join(self._path):.80}" if self._path else what] = None

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise _TooComplex

    def _child(self, step: str, schemas: list[Any]) -> Node:
        self._path.append(step)
        try:
            return self._node(schemas)
        finally:
            self._path.pop()

    def _node(self, schemas: list[Any]) -> Node:
        """The node for values that fit all of `schemas`."""
        if not any(schema and "$ref" in schema for schema in self._direct(schemas)):
            return self._built(schemas)
        key = tuple(dict.fromkeys(id(self._target(schema)) for schema in schemas if schema != {}))
        if key not in self._known:
            name = f"d{len(self._known)}"
            self._known[key] = {"$ref": f"#/$defs/{name}"}
            node = self._definitions[name] = self._built(schemas)
            if not node:
                self._known[key] = node
        return self._known[key]

    def _direct(self, schemas: list[Any]) -> Iterator[Any]:
        """These, and the schemas inside them that apply to the same value."""
        for schema in schemas:
            yield schema
            for key in ("allOf", "anyOf", "oneOf") if schema else ():
                yield from self._direct(schema.get(key, []))

    def _target(self, schema: Any) -> Any:
        """What it refers to, if it does nothing else."""
        if schema and schema.keys() - {"description", "default"} == {"$ref"}:
            return self._modern["$defs"][_name(schema)]
        return schema

    def _built(self, schemas: list[Any]) -> Node:
        try:
            if len(self._path) > _DEEPEST:
                raise _TooComplex
            branches = self._branches(schemas, ())
        except _TooComplex:
            self._loosen("a part that is too complex")
            return {}
        options = [self._typed(parts) for parts in branches]
        exclusive = any("oneOf" in part for parts in branches for part in parts)
        if exclusive and not all(self._apart(*two) for two in itertools.combinations(options, 2)):
            self._loosen("oneOf")
        return union([node for nodes in options for node in nodes], self._definitions)

    def _branches(self, schemas: list[Any], above: tuple[int, ...]) -> list[Parts]:
        """Each way to fit all of `schemas`, with references followed and a member of each union."""
        if len(above) > _MOST_NESTED:
            raise _TooComplex
        branches: list[Parts] = [[]]
        for schema in schemas:
            if schema is False or id(schema) in above:  # No value ends a loop of references.
                return []
            inside = (*above, id(schema))
            factors = []
            if "$ref" in schema:
                factors.append(self._branches([self._modern["$defs"][_name(schema)]], inside))
            factors += [self._branches(schema.get("allOf", []), inside), [[schema]]]
            for members in (schema[key] for key in ("anyOf", "oneOf") if key in schema):
                factors.append([way for one in members for way in self._branches([one], inside)])
            for factor in factors:
                if len(branches) > 1 and len(branches) * len(factor) > _MOST_BRANCHES:
                    self._loosen("a union among many")
                    continue
                branches = [before + more for before in branches for more in factor]
            self._spend(sum(map(len, branches)))
        return [list({id(part): part for part in parts}.values()) for parts in branches]

    def _typed(self, parts: Parts) -> list[Node]:
        """A node for each type of value that fits."""
        parts = [part for part in parts if part.keys() - _NEUTRAL]
        if any(part.get("not") == {} for part in parts):
            return []
        types = _common_types(parts)
        if any("enum" in part or "const" in part for part in parts):
            return self._listed(parts, types)
        for key in _UNENFORCED:
            if any(part.get(key) is not None for part in parts):
                self._loosen(key)
        if not any(part.keys() - _NEUTRAL - set(_UNENFORCED) for part in parts):
            return [{}]
        nodes = []
        for kind in types:
            keywords: dict[str, Any] | None = {}
            if kind == "object":
                keywords = self._object(parts)
            elif kind == "array":
                keywords = self._array(parts)
            elif kind == "string":
                keywords = string_keywords(parts, self._loosen)
            elif kind in ("number", "integer"):
                keywords = number_keywords(parts, kind, self._loosen)
            if keywords is not None:
                nodes.append({"type": kind, **keywords})
        return nodes

    def _listed(self, parts: Parts, types: list[str]) -> list[Node]:
        source = next(part for part in parts if "enum" in part or "const" in part)
        values = [source["const"]] if "const" in source else source["enum"]
        values = [value for value in values if has_type(value, types)]
        self._steps += len(repr(values)) // 32
        rest = [{k: v for k, v in part.items() if k not in _APPLICATORS} for part in parts]
        if sum(len(part.keys() - _NEUTRAL - {"type"}) for part in rest) > 1:
            from llamakv.core.json_schema.validation import fitting

            values = fitting(values, {"allOf": rest, "$defs": self._modern.get("$defs", {})})
        by_type: dict[str, list[Any]] = {}
        for value in values:
            kind = type_of(value)
            by_type.setdefault(kind, []).append(int(value) if kind == "integer" else value)
        return [{"type": kind, "enum": listed} for kind, listed in by_type.items()]

    def _array(self, parts: Parts) -> dict[str, Any] | None:
        fewest = max((part.get("minItems", 0) for part in parts), default=0)
        most = min((part["maxItems"] for part in parts if "maxItems" in part), default=None)
        length = max(len(part.get("prefixItems", ())) for part in parts)
        if length > _MOST_ITEMS or fewest > _MOST_ITEMS:
            self._loosen("a very long array")
            return {"items": {}}
        nodes = []
        for n in range(length + 1):
            own = [
                part["prefixItems"][n] if n < len(part.get("prefixItems", ())) else part["items"]
                for part in parts
                if n < len(part.get("prefixItems", ())) or "items" in part
            ]
            nodes.append(self._child(str(n) if n < length else "*", own))
            if nodes[-1] is False:
                most = n if most is None else min(most, n)
                break
        if most is not None and most < fewest:
            return None
        if most is not None and most > _MOST_ITEMS:
            self._loosen("maxItems")
            most = None
        keywords = {"prefixItems": nodes[:-1] or None, "items": nodes[-1]}
        keywords |= {"minItems": fewest or None, "maxItems": most}
        return {key: value for key, value in keywords.items() if value is not None}

    def _object(self, parts: Parts) -> dict[str, Any] | None:
        parts = [self._with_names(part) for part in parts]
        listed = list(dict.fromkeys(key for part in parts for key in part.get("properties", ())))
        # Pydantic leaves a union's tag optional if it has a default, and then refuses its absence.
        tags = [part["discriminator"] for part in parts if part.get("discriminator") in listed]
        stated = (key for part in parts for key in part.get("required", ()))
        required = list(dict.fromkeys([*stated, *tags]))
        conditional = self._conditional(parts)
        keys = list(dict.fromkeys([*listed, *required, *conditional]))
        if len(keys) > _MOST_PROPERTIES:
            self._loosen("a very wide object")
            return any_object()
        properties = {}
        for key in keys:
            own = [schema for part in parts for schema in _for_key(part, key)]
            if not own and key in conditional:
                ways = [self._child(key, [schema]) for schema in conditional[key]]
                properties[key] = union(ways, self._definitions) or {}
            else:
                properties[key] = self._child(key, own)
            if properties[key] is False and key in required:
                if not self._forgiving:
                    return None
                self._loosen(f"the property {key!r:.60}, which no value fits,")
                properties[key] = {}
        node = {"properties": properties, "required": required, **self._other_keys(parts)}
        silent = not any("additionalProperties" in part for part in parts)
        fewest = max(part.get("minProperties", 0) for part in parts)
        if silent and listed and set(required) <= set(listed) and fewest <= len(keys):
            node["additionalProperties"] = False
        return self._counted(node, parts)

    def _with_names(self, part: dict[str, Any]) -> dict[str, Any]:
        """`propertyNames`, which is how pydantic writes a dict's keys, as keywords of the form."""
        if "propertyNames" not in part:
            return part
        nodes = [node for way in self._ways([part["propertyNames"]]) for node in self._typed(way)]
        names = [node for node in nodes if node.get("type", "string") == "string"]
        if any(node.keys() <= {"type"} for node in names):
            return part
        if part.keys().isdisjoint(("properties", "patternProperties")):
            value = part.get("additionalProperties", {})
            closed = {**part, "additionalProperties": False}
            if all("enum" in node for node in names):
                keys = (key for node in names for key in node["enum"])
                return closed | {"properties": dict.fromkeys(keys, value)}
            if len(names) == 1 and names[0].keys() == {"type", "pattern"}:
                return closed | {
                    "patternProperties": {
                        part["propertyNames"].get("pattern", names[0]["pattern"]): value
                    }
                }
        self._loosen("propertyNames")
        return part

    def _ways(self, schemas: list[Any]) -> list[Parts]:
        try:
            return self._branches(schemas, ())
        except _TooComplex:
            self._loosen("a part that is too complex")
            return [[]]

    def _conditional(self, parts: Parts) -> dict[str, list[Any]]:
        """The keys that conditions name, with their schemas. Closing the object must spare them."""
        found: dict[str, list[Any]] = {}
        seen: set[int] = set()
        waiting = [(part, False) for part in reversed(parts)]
        while waiting:
            part, inside = waiting.pop()
            if id(part) in seen:
                continue
            seen.add(id(part))
            needs = part.get("dependentRequired", {})
            for key in (
                *needs,
                *itertools.chain(*needs.values()),
                *part.get("dependentSchemas", ()),
            ):
                found.setdefault(key, [])
            for key in part.get("required", ()) if inside else ():
                found.setdefault(key, [])
            for key, schema in part.get("properties", {}).items() if inside else ():
                found.setdefault(key, []).append(schema)
            inner = [part[key] for key in ("then", "else") if key in part]
            for schema in (*inner, *part.get("dependentSchemas", {}).values()):
                waiting += [(one, True) for way in self._ways([schema]) for one in way]
        return found

    def _other_keys(self, parts: Parts) -> dict[str, Any]:
        """`patternProperties` and `additionalProperties`."""

        def rest(but: Any = None) -> list[Any]:
            key = "additionalProperties"
            return [part[key] for part in parts if key in part and part is not but]

        additional = self._child("*", rest())
        keyed = [part for part in parts if part.get("patternProperties")]
        if len(keyed) == 1 and _one_schema_for_a_key(keyed[0]["patternProperties"]):
            by_pattern = {
                patterns.read(pattern).whole: self._child("*", [schema, *rest(but=keyed[0])])
                for pattern, schema in keyed[0]["patternProperties"].items()
            }
            return {"patternProperties": by_pattern, "additionalProperties": additional}
        if keyed:
            self._loosen("patternProperties")
            schemas = (schema for part in keyed for schema in part["patternProperties"].values())
            nodes = [self._child("*", [schema]) for schema in schemas]
            additional = union([additional, *nodes], self._definitions)
        return {"additionalProperties": additional}

    def _counted(self, node: dict[str, Any], parts: Parts) -> dict[str, Any] | None:
        named = sum(value is not False for value in node["properties"].values())
        certain = len(node["required"])
        closed = node["additionalProperties"] is False and "patternProperties" not in node
        fewest = max(part.get("minProperties", 0) for part in parts)
        most = min((p["maxProperties"] for p in parts if "maxProperties" in p), default=None)
        if (most is not None and most < max(fewest, certain)) or (closed and named < fewest):
            return None
        counts = {"minProperties": fewest} if fewest > certain else {}
        if most is not None and not (closed and named <= most):
            counts["maxProperties"] = most
        if named > certain or any(count > _MOST_ITEMS for count in counts.values()):
            for key in counts:
                self._loosen(key)
            return node
        return node | counts

    def _apart(self, these: list[Node], those: list[Node], depth: int = 0) -> bool:
        """Whether no value is of both: by its type, its enum, or a property that both require."""

        def options(node: Node) -> list[Node]:
            node = self._definitions.get(_name(node), {}) if "$ref" in node else node
            return list(node.get("anyOf", [node]))

        def apart(a: Node, b: Node) -> bool:
            if not (a and b):
                return False
            if a["type"] != b["type"]:
                return {a["type"], b["type"]} != {"integer", "number"}
            if "enum" in a and "enum" in b:
                return not any(value in b["enum"] for value in a["enum"])
            return not depth and any(
                self._apart(options(a["properties"][key]), options(b["properties"][key]), 1)
                for key in a.get("required", ())
                if key in b.get("required", ())
            )

        self._steps += 1
        return self._steps < _MOST_STEPS and all(apart(a, b) for a in these for b in those)


def _common_types(parts: Parts) -> list[str]:
    types = list(TYPES)
    for named in (part["type"] for part in parts if "type" in part):
        own = named if isinstance(named, list) else [named]
        types = [kind for kind in (own + ["integer"] * ("number" in own)) if kind in types]
    covered = {"integer"} if "number" in types else set()
    return [kind for kind in dict.fromkeys(types) if kind not in covered]


def _one_schema_for_a_key(by_pattern: dict[str, Any]) -> bool:
    """Whether a grammar can tell from a key which of these schemas its value must fit."""
    read = [(patterns.read(pattern), schema) for pattern, schema in by_pattern.items()]
    return (
        len(read) <= _MOST_PATTERNS
        and all(pattern.exact for pattern, _ in read)
        and all(x == y or a.apart_from(b) for (a, x), (b, y) in itertools.combinations(read, 2))
    )


def _for_key(part: dict[str, Any], key: str) -> list[Any]:
    """The schemas of one part that apply to a key's value."""
    own = [part["properties"][key]] if key in part.get("properties", ()) else []
    for pattern, schema in part.get("patternProperties", {}).items():
        if patterns.read(pattern).matches(key):
            own.append(schema)
    if not own and "additionalProperties" in part:
        own.append(part["additionalProperties"])
    return own
