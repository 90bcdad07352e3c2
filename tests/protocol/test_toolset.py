"""Tools that a history loads are described in place, so that the prompt's start stays the same."""

import pytest

from llamakv.core.options import check_options, combine
from llamakv.prompt.messages import normalize
from tests.protocol.test_requests import HELLO, job_of, read

EMPTY = {"type": "object", "properties": {}}
SEARCH = {"name": "search", "input_schema": EMPTY}
LATER = {"name": "later", "description": "Found late.", "input_schema": EMPTY}
REFERENCE = {"type": "tool_reference", "name": "later"}
FUNCTION = {"type": "function", "name": "later", "description": "Found late."}
ANSWERED = [*HELLO, {"role": "assistant", "content": "Hi"}]


def offered(job):
    """For each tool that can be called, whether the template lists it."""
    functions = [tool["function"] for tool in job.options["tools"]]
    return {function["name"]: not function.get("defer_loading") for function in functions}


def assert_loaded_in_place(job, searcher):
    assert offered(job) == {searcher: True, "later": False}
    assert "Found late." in job.prompts[0][-1]["content"][0]["text"]


@pytest.mark.parametrize(
    ("role", "block"),
    [
        ("system", {"type": "tool_addition", "tool": REFERENCE}),
        (
            "system",
            {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LATER}},
        ),
        (
            "user",
            {
                "type": "tool_result",
                "tool_use_id": "c",
                "content": [{"type": "tool_reference", "tool_name": "later"}],
            },
        ),
    ],
)
def test_a_deferred_tool_is_callable_from_its_loading_to_its_removal(role, block):
    tools = [SEARCH, LATER | {"defer_loading": True}]
    assert offered(job_of("messages", tools=tools)) == {"search": True}
    messages = [*HELLO, {"role": role, "content": [block]}]
    assert_loaded_in_place(job_of("messages", tools=tools, messages=messages), "search")
    messages.append({"role": "system", "content": [{"type": "tool_removal", "tool": REFERENCE}]})
    assert offered(job_of("messages", tools=tools, messages=messages)) == {"search": True}


@pytest.mark.parametrize(
    "item",
    [
        {"type": "tool_search_output", "call_id": "c", "execution": "client"},
        {"type": "additional_tools", "role": "developer"},
    ],
)
def test_an_input_item_loads_tools(item):
    tools = [{"type": "tool_search", "execution": "client", "parameters": EMPTY}]
    job = job_of("responses", tools=tools, input=[*ANSWERED, item | {"tools": [FUNCTION]}])
    assert_loaded_in_place(job, "tool_search")


def test_deferred_tools_are_listed_if_only_a_hosted_search_could_find_them():
    for api, search, tool in [
        ("messages", {"type": "tool_search_tool_bm25_20251119"}, LATER),
        ("responses", {"type": "tool_search"}, FUNCTION),
    ]:
        job, _, body = read(api, tools=[search, tool | {"defer_loading": True}])
        assert (offered(job), body.ignored()) == ({"later": True}, [f"tools.{search['type']}"])


def test_allowed_tools_leave_only_those():
    flat = [{"type": "function", "name": name} for name in "ab"]
    choice = {"type": "allowed_tools", "mode": "required", "tools": flat[1:]}
    nested = [{"type": "function", "function": {"name": name}} for name in "ab"]
    inner = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": nested[1:]}}
    for api, tools, tool_choice in ("responses", flat, choice), ("chat", nested, inner):
        job = job_of(api, tools=tools, tool_choice=tool_choice)
        assert (offered(job), job.options["tool_choice"]) == ({"b": True}, "required")


def settings_of(**fields):
    return combine(check_options(job_of("chat", **fields).options))


def test_what_other_servers_take_of_tools_is_taken():
    bare = {"name": "bare", "parameters": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": f} for f in (bare, bare, LATER | {"parameters": []})]
    del tools[2]["function"]["input_schema"]
    settings = settings_of(tools=tools, tool_choice="any", stop=["", "x"])
    assert [list(tool.parameters["properties"]) for tool in settings.tools] == [["city"], []]
    assert (settings.tool_choice, settings.stop) == ("required", ("x",))


def test_a_tools_result_may_be_an_object():
    [result] = normalize([{"role": "tool", "content": {"sky": "grå"}}], None)
    assert result["content"] == '{"sky": "grå"}'
