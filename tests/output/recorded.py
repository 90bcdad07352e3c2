"""Read the replies that llama.cpp's `tests/test-chat.cpp` records, and what it expects of each.

The file is a program, so this follows the little of C++ that its cases are written in.
"""

import ast
import functools
import json
import re
from collections import ChainMap
from dataclasses import dataclass, field

from benchmarks.sdist import llama_cpp_source

TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|^\#[^\n]*
    |(?P<token>R"(?P<fence>[^(\s]*)\(.*?\)(?P=fence)"|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'
    |\w+(?:::\w+)*|==|\S)""",
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
BRACKETS = {"(": ")", "{": "}", "[": "]"}


@dataclass
class Group:
    """Tokens between a pair of brackets."""

    bracket: str
    items: list


@dataclass
class Case:
    template: str
    """A file's stem, or a name for `source`."""
    source: str | None
    text: str | None = None
    settings: dict = field(default_factory=dict)
    """The arguments of the builder's methods, such as `tools` and `expect`, by their names."""


def message(content="", reasoning="", name="", arguments="", own=""):
    calls = [[name, arguments, own]] if name else []
    return {"role": "assistant", "content": content, "reasoning": reasoning, "calls": calls}


def tester(path, *rest):
    source = next((given for given in rest if isinstance(given, str)), None)
    return Case(path.rpartition("/")[2].removesuffix(".jinja"), source)


def listed_tools(tools):
    functions = (tool["function"] for tool in tools)
    return [[f["name"], f["description"], json.dumps(f["parameters"])] for f in functions]


FUNCTIONS = {
    "simple_assist_msg": message,
    "message_with_tool_calls": lambda *call: message("", "", *call),
    "message_with_tool_calls_and_reasoning": lambda name, given, thought: message(
        "", thought, name, given
    ),
    "message_with_content_and_tool_call": lambda content, *call: message(content, "", *call),
    "message_with_reasoning_and_tool_call": lambda *rest: message("", *rest),
    "message_with_reasoning_content_and_multiple_tool_calls": lambda thought, content, calls: (
        message(content, thought) | {"calls": calls}
    ),
    "peg_tester": tester,
    "common_chat_templates_ptr": lambda source: source,
    "common_chat_templates_init": lambda _, source: source,
    "common_chat_tools_parse_oaicompat": listed_tools,
    "std::string": lambda text: text,
    "json::parse": json.loads,
    "json": dict,
}
CONSTANTS = {"true": True, "false": False, "nullptr": None, "detailed_debug": False}


@functools.cache
def cases():
    source = (llama_cpp_source() / "tests" / "test-chat.cpp").read_text(encoding="utf-8")
    tokens = (found["token"] for found in TOKEN.finditer(source) if found["token"])
    program = Program()
    scope = ChainMap({})
    program.run(grouped(tokens), scope)
    program.call("test_template_output_peg_parsers", [False], scope)
    return program.cases


def grouped(tokens, closer=None):
    items = []
    for token in tokens:
        if token == closer:
            break
        items.append(Group(token, grouped(tokens, BRACKETS[token])) if token in BRACKETS else token)
    return items


def split(items, separator):
    parts = [[]]
    for item in items:
        if item == separator:
            parts.append([])
        else:
            parts[-1].append(item)
    return [part for part in parts if part]


def is_group(item, bracket):
    return isinstance(item, Group) and item.bracket == bracket


def is_string(item):
    return isinstance(item, str) and item.endswith('"')


def string(token):
    if token.startswith("R"):
        return token[token.index("(") + 1 : token.rindex(")")]
    return ast.literal_eval(token)


class Program:
    """Names hold functions that compute their values, so that only what a case uses is read."""

    def __init__(self):
        self.cases = []
        self.functions = {}

    def call(self, name, arguments, scope):
        parameters, body = self.functions[name]
        names = (parameter[-1] for parameter in split(parameters.items, ","))
        given = {n: lambda v=value: v for n, value in zip(names, arguments, strict=True)}
        self.run(body.items, ChainMap(given, scope.maps[-1]))

    def run(self, items, scope):
        statement = []
        for item in items:
            if item == ";":
                self.statement(statement, scope)
                statement = []
            elif is_group(item, "{") and (not statement or is_group(statement[-1], "(")):
                self.block(statement, item, scope)
                statement = []
            else:
                statement.append(item)

    def block(self, head, body, scope):
        if not head:
            self.run(body.items, scope.new_child())
        elif head[0] == "for" and is_group(head[1].items[-1], "{"):
            *_, name, _, values = head[1].items
            for value in self.value([values], scope):
                self.run(body.items, scope.new_child({name: lambda value=value: value}))
        elif head[:2] == ["static", "void"]:
            self.functions[head[2]] = head[-1], body
        else:
            assert len(scope.maps) == 1 or "'run'" not in repr(body), "a case would be missed"

    def statement(self, items, scope):
        if len(items) < 2:
            return
        if items[-2] == "run" or items[0] == "test_lfm2_parser":
            self.value(items, scope)
        elif items[0] == "common_chat_msg" and len(items) == 2:
            blank = message()
            scope[items[1]] = lambda: blank
        elif items[1] == "." and items[2] in ("role", "content", "tool_call_id"):
            scope[items[0]]()[items[2]] = self.value(items[4:], scope)
        elif "=" in items and isinstance(name := items[items.index("=") - 1], str):
            given = items[items.index("=") + 1 :]
            scope[name] = functools.cache(lambda: self.value(given, scope))
        elif is_group(items[-1], "{") and isinstance(items[-2], str):
            scope[items[-2]] = lambda: self.value(items[-1:], scope)

    def value(self, items, scope):
        if "?" in items:
            condition, choices = split(items, "?")
            return self.value(split(choices, ":")[not self.value(condition, scope)], scope)
        if "==" in items:
            left, right = (self.value(side, scope) for side in split(items, "=="))
            return left == right
        if "+" in items:
            return "".join(self.value(term, scope) for term in split(items, "+"))
        if all(map(is_string, items)):
            return "".join(map(string, items))
        first, *methods = split(items, ".")
        value = self.primary(first, scope)
        for name, arguments in methods:
            value = self.method(value, name, self.values(arguments, scope))
        return value

    def values(self, group, scope):
        return [self.value(part, scope) for part in split(group.items, ",")]

    def primary(self, items, scope):
        first, *items = items
        if isinstance(first, Group):
            values = self.values(first, scope)
            return values if first.bracket == "{" else values[0]
        if items and first in FUNCTIONS:
            return FUNCTIONS[first](*self.values(items[0], scope))
        if items:
            return self.call(first, self.values(items[0], scope), scope)
        if first.isdigit() or first.startswith("COMMON_"):
            return int(first) if first.isdigit() else first.rpartition("_")[2].lower()
        return CONSTANTS[first] if first in CONSTANTS else scope[first]()

    def method(self, value, name, arguments):
        if name == "dump":
            return json.dumps(value)
        if name == "test":
            return Case(value.template, value.source, arguments[0])
        if name == "run":
            self.cases.append(value)
        else:
            value.settings[name] = arguments[0] if arguments else True
        return value
