"""Requests share grammars exactly when their constraints are the same."""

import gc
import itertools
import weakref

from llamakv import Tool
from llamakv.core.options import check_options, combine
from tests.output.templates import Model


def tool(name, key="a", function=None):
    return Tool({"name": name, "parameters": {"type": "object", "required": [key]}}, function)


def constraints():
    tools = [tool("f"), tool("g")]
    return [
        {"schema": {"enum": [1, 2]}},
        {"schema": {"enum": [True, 2]}},
        {"schema": {"enum": [1, 2]}, "thinking": False},
        {"regex": "a"},
        {"regex": "b"},
        {"grammar": 'root ::= "a"'},
        {"grammar": 'root ::= "b"'},
        {"choices": ["a", "b"]},
        {"choices": ["a", "c"]},
        {"tools": tools},
        {"tools": [tool("f"), tool("h")]},
        {"tools": [tool("f"), tool("g", key="b")]},
        {"tools": tools, "tool_choice": "required"},
        {"tools": tools, "tool_choice": "f"},
        {"tools": tools, "parallel_tool_calls": False},
    ]


def grammars(speaker, **options):
    return speaker.compiler.grammars(speaker.form, combine(check_options(options)))


def test_only_a_change_of_constraint_makes_new_grammars():
    speaker = Model("Qwen-Qwen3-0.6B", False)
    made = [grammars(speaker, **options) for options in constraints()]
    assert all(a is not b for a, b in itertools.combinations(made, 2))
    for first, options in zip(made, constraints(), strict=True):
        assert grammars(speaker, **options, temperature=0, cache_salt="other") is first


def test_kept_grammars_do_not_keep_a_tools_function_alive():
    speaker = Model("Qwen-Qwen3-0.6B", False)

    def function(a):
        return a

    made, alive = grammars(speaker, tools=[tool("f", function=function)]), weakref.ref(function)
    del function
    gc.collect()
    assert alive() is None
    assert grammars(speaker, tools=[tool("f")]) is made
