"""Constraints that are deep, wide or exponential. As a program, it compiles those it is named."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from llamakv import InvalidRequestError
from tests.output.templates import model

FORMATS = ("Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it")


def chain(length, link, last=None):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    links[f"d{length}"] = {"type": "integer"} if last is None else last
    return {"properties": {"a": {"$ref": "#/$defs/d0"}}, "required": ["a"], "$defs": links}


def one(value):
    return {"type": "object", "properties": {"a": value}, "required": ["a"]}


SCHEMAS = {
    "references": chain(5000, lambda ref: ref),
    "arrays": chain(3500, lambda ref: {"type": "array", "items": ref}),
    "objects": chain(2000, one),
    "unions": chain(3500, lambda ref: {"anyOf": [ref]}),
    "anyOf": chain(40, lambda ref: {"anyOf": [ref, ref]}),
    "empty anyOf": chain(40, lambda ref: {"anyOf": [ref, ref]}, {"anyOf": []}),
    "allOf": chain(40, lambda ref: {"allOf": [ref, ref]}),
    "products": one({"allOf": [{"anyOf": [one({}), {"required": [f"k{n}"]}]} for n in range(40)]}),
    "cycle": chain(0, None, {"allOf": [{"$ref": "#/$defs/d0"}] * 2}),
    "wide": {"properties": {f"k{n}": {} for n in range(15_000)}},
    "widest": {"properties": {f"k{n}": {} for n in range(2048)}},
    "wide references": {
        "properties": {f"k{n}": {"$ref": "#/$defs/a"} for n in range(2048)},
        "$defs": {"a": {"type": "array", "items": {"$ref": "#/$defs/b"}}, "b": {"type": "integer"}},
    },
    "enum": one({"enum": list(range(30_000))}),
    "items": one({"type": "array", "minItems": 10**9, "maxItems": 2 * 10**9}),
    "prefixes": one({"type": "array", "prefixItems": [{}] * 30_000}),
    "length": one({"type": "string", "minLength": 10**9}),
    "number": one({"type": "number", "minimum": 1e-300, "maximum": 1e300, "multipleOf": 1e-9}),
    "backslashes": one({"type": "string", "pattern": "[" + "\\" * 200}),
    "options": one({"type": "string", "pattern": "a?" * 100_000}),
    "brackets": one({"type": "string", "pattern": "[" * 200_000}),
    "long constant": one({"const": "a" * 200_000}),
}
CASES = {f"schema {name}": {"schema": schema} for name, schema in SCHEMAS.items()}
CASES |= {
    f"tool {name}": {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "required"}
    for name, schema in SCHEMAS.items()
}
CASES |= {
    "regex groups": {"regex": "(" * 50_000 + "a" + ")" * 50_000},
    "regex powers": {"regex": "(" * 20 + "a" + "{1000})" * 20},
    "regex states": {"regex": "[ab]*a[ab]{5000}"},
    "regex options": {"regex": "a?" * 100_000},
    "gbnf groups": {"grammar": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000},
    "gbnf repeats": {"grammar": 'root ::= ("a" root?){999999999}'},
    "gbnf chain": {
        "grammar": "root ::= r0\n"
        + "".join(f'r{n} ::= r{n + 1} "a"\n' for n in range(9000))
        + 'r9000 ::= "a"'
    },
    "lark groups": {"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000},
    "lark rules": {
        "grammar": "start: r0\n"
        + "".join(f"r{n}: r{n + 1}\n" for n in range(15_000))
        + 'r15000: "a"'
    },
    "lark terminals": {
        "grammar": "start: T0\n"
        + "".join(f"T{n}: T{n + 1}\n" for n in range(15_000))
        + 'T15000: "a"'
    },
    "lark nested terminals": {
        "grammar": "start: T0\n"
        + "".join(f'T{n}: "a" | T{n + 1}? "b"\n' for n in range(9000))
        + 'T9000: "a"'
    },
    "lark doubling": {
        "grammar": "start: T0\n"
        + "".join(f"T{n}: T{n + 1} T{n + 1}\n" for n in range(40))
        + 'T40: "a"'
    },
    "lark nested": {"grammar": "start: %lark {" * 10_000 + 'start: "a"' + "}" * 10_000},
    "choices": {"choices": ["a" * n for n in range(1, 700)]},
}


def follow(name, options, seed=0):
    """The reason why a short reply under these options ends, or None if they are refused."""
    own, rng = model(name, False), np.random.default_rng(seed)
    with contextlib.suppress(InvalidRequestError):
        return own.generate(
            lambda _: rng.standard_normal(own.vocabulary.size, np.float32), max_tokens=60, **options
        )[1]
    return None


def run(case):
    for name in FORMATS if case.startswith("tool") else FORMATS[:1]:
        with ThreadPoolExecutor() as thread:  # Its stack is the one that an engine compiles on.
            thread.submit(follow, name, CASES[case]).result()
        model(name, False).compiler.close()


if __name__ == "__main__":
    for case in sys.argv[1:]:
        print(case, flush=True)
        run(case)
