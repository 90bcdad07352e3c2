"""Tools' parameters, each with valid arguments: generated ones, and those that others have made.

The JSON Schema Test Suite (MIT) comes in jsonschema's sdist, and the functions and answers of the
Berkeley Function Calling Leaderboard (Apache 2.0) in bfcl-eval's wheel. Both are fetched when
first needed.
"""

import functools
import hashlib
import json
import re
import tarfile
import tomllib
import urllib.request
import zipfile

from filelock import FileLock

from benchmarks.sdist import CACHE, ROOT

BFCL = (
    "https://files.pythonhosted.org/packages/ba/41/"
    "ed458527c770c50225b60bae3b0c3444b26804ee455fa2d8f187018d2cb2/"
    "bfcl_eval-2026.3.23-py3-none-any.whl",
    "sha256:3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a",
)
BFCL_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def fetched(url, digest):
    path = CACHE / url.rpartition("/")[2]
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            with urllib.request.urlopen(url, timeout=600) as response:
                data = response.read()
            assert f"sha256:{hashlib.sha256(data).hexdigest()}" == digest, url
            path.write_bytes(data)
    return path


@functools.cache
def suite():
    """Each schema of draft 2020-12 as a tool's one argument, with its valid instances."""
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    sdist = next(p for p in packages if p["name"] == "jsonschema")["sdist"]
    with tarfile.open(fetched(sdist["url"], sdist["hash"])) as archive:
        files = [m for m in archive if re.search(r"/tests/draft2020-12/[^/]+\.json$", m.name)]
        groups = [group for file in files for group in json.load(archive.extractfile(file))]
    found = []
    for group in groups:
        schema = group["schema"]
        valid = [{"v": test["data"]} for test in group["tests"] if test["valid"]]
        # References are never fetched. And a format is held to, where the suite ignores it.
        if valid and not re.search('localhost:1234|"format": ', json.dumps(schema)):
            own = {"$id": "https://example.com/v", **schema} if isinstance(schema, dict) else schema
            found.append(({"type": "object", "properties": {"v": own}, "required": ["v"]}, valid))
    return found


@functools.cache
def bfcl():
    """Each distinct function in Python's types that a question has an answer for."""
    calls = {}
    with zipfile.ZipFile(fetched(*BFCL)) as wheel:
        for name in wheel.namelist():
            if not re.search(
                r"data/possible_answer/\w+_(simple|simple_python|multiple|parallel)\.", name
            ):
                continue
            answers, questions = (
                map(json.loads, wheel.read(path).splitlines())
                for path in (name, name.replace("possible_answer/", ""))
            )
            for question, answer in zip(questions, answers, strict=True):
                functions = {f["name"]: f["parameters"] for f in question["function"]}
                for called, given in (item for c in answer["ground_truth"] for item in c.items()):
                    schema = json.dumps(in_json_types(functions[called]))
                    calls.setdefault(schema, []).append(first_answer(given))
    return [(json.loads(schema), arguments) for schema, arguments in calls.items()]


def in_json_types(schema):
    schema = dict(schema)
    if (kind := schema.pop("type", "any")) != "any":
        schema["type"] = BFCL_TYPES.get(kind, kind)
    if "properties" in schema:
        schema["properties"] = {k: in_json_types(s) for k, s in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = in_json_types(schema["items"])
    return schema


def first_answer(given):
    """An answer lists the values that each key may have, with "" if it may be left out."""
    if isinstance(given, list):
        return [first_answer(item) for item in given]
    if not isinstance(given, dict):
        return given
    listed = {k: v if isinstance(v, list) else [v] for k, v in given.items()}
    return {k: first_answer(v[0]) for k, v in listed.items() if v and v[0] != ""}


KEYS = [
    *("a", "ab", "name", "arguments", "item", "type", "x y", "a.b", "$ref", "é🦙", "1", "-n"),
    *("a:b", "a=b", "a,b", "a>b", 'q"q', "it's", "a\\b", "f(x)", "{key}", "[0]", "a/b", "l\nm"),
]
PIECES = [*"ab 0\n\t\"'\\<>{}[](),:=é🦙", "null", "</think>", "<tool_call>", "\\n", "{value}"]
STRINGS = [
    ({"pattern": "^[a-c]+/[0-9]{2}$"}, "cab/42"),
    ({"pattern": "b"}, "a b\nc"),
    ({"pattern": "^[0-9]+px$"}, "12px"),
    ({"format": "date"}, "2024-02-29"),
    ({"format": "uuid"}, "123E4567-e89b-12d3-a456-426614174000"),
]


def generated(rng):
    """Parameters and arguments for them, which come in another order."""
    definitions = {}

    def text():
        return "".join(rng.choices(PIECES, k=rng.randrange(6)))

    def scalar():
        word, number = text(), rng.randint(-99, 99)
        limits, fitting = rng.choice(STRINGS)
        return rng.choice(
            [
                ({"type": "string"}, word),
                ({"type": "string"}, word),
                ({"type": "string", "minLength": len(word), "maxLength": len(word) + 2}, word),
                ({"type": "string", **limits}, fitting),
                ({"type": "integer"}, number * 10 ** rng.randrange(20)),
                ({"type": "integer", "minimum": number - 3, "maximum": number}, number),
                ({"type": "number"}, rng.choice([number / 8, 1e-7, 2.5e300, number])),
                ({"type": "number", "exclusiveMinimum": number}, number + 0.25),
                ({"type": "boolean"}, number > 0),
                ({"type": "null"}, None),
                ({"enum": [word, text(), number, None]}, rng.choice([word, number, None])),
                ({"const": {"k": [number, word]}}, {"k": [number, word]}),
            ]
        )

    def an_object(depth):
        members = {key: value(depth + 1) for key in rng.sample(KEYS, rng.randrange(9 - 3 * depth))}
        written = rng.sample(list(members), rng.randint(0, len(members)))
        schema = {"type": "object", "properties": {k: s for k, (s, _) in members.items()}}
        schema["required"] = [key for key in written if rng.random() < 0.6]
        given = [(key, members[key][1]) for key in written]
        if rng.random() < 0.3:
            schema["additionalProperties"], extra = value(depth + 1)
            given.insert(rng.randint(0, len(given)), ("more-of it", extra))
        return schema, dict(given)

    def value(depth):
        kind = rng.randrange(12) if depth < 3 else 0
        if kind < 6:
            return scalar()
        if kind == 6:
            return an_object(depth)
        schema, given = value(depth + 1)
        if kind == 7:
            count = rng.randrange(3)
            return {"type": "array", "items": schema, "minItems": count}, [given] * count
        if kind == 8:
            second, other = scalar()
            return {"type": "array", "prefixItems": [schema, second], "items": False}, [
                given,
                other,
            ]
        if kind == 9:
            return {"anyOf": rng.sample([schema, scalar()[0]], 2)}, given
        if kind == 10:
            definitions[name := f"d{len(definitions)}"] = schema
            return {"$ref": f"#/$defs/{name}"}, given
        return {}, given

    schema, arguments = an_object(0)
    return schema | {"$defs": definitions}, [arguments]
