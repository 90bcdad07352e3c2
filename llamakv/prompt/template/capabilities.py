"""What one template wants of its messages, and the format that its model replies in."""

import functools
import hashlib
import json
import re
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

from llamakv.core.errors import InvalidRequestError
from llamakv.core.reply_format import ReplyFormat, ToolSupport
from llamakv.core.tools import Tool
from llamakv.output.writing import write_calls
from llamakv.prompt.markers import ESCAPE
from llamakv.prompt.pairing import paired
from llamakv.prompt.template import listing, roles
from llamakv.prompt.template.budget import Exhausted
from llamakv.prompt.template.effort import effort_variables
from llamakv.prompt.template.generic import Messages, with_calls_as_text, with_tools_listed
from llamakv.prompt.template.habits import known_calls
from llamakv.prompt.template.probing import NAME, QUESTION, TEXT, THOUGHT, TOOLS, Probe, calling
from llamakv.prompt.template.render import ChatTemplate

_SPLICE = f"{ESCAPE}@"
_SPLICES = re.compile(f"({_SPLICE}[0-9]+;)")
_ASKED = {"role": "user", "content": QUESTION}


class Capabilities:
    """What one template can render, and how its model lays replies out.

    All of it is found by trying: a template's source says little about what it does.

    `constants` go into every rendering. `specials` are the vocabulary's special tokens, and `ends`
    those among them that end a reply.
    """

    def __init__(
        self,
        template: ChatTemplate,
        constants: Mapping[str, str],
        specials: Collection[str],
        ends: Collection[str],
        override: ReplyFormat | None = None,
    ) -> None:
        self._template = template
        self._constants = constants
        self._quirks: set[str] = set()
        self._role_limits = functools.cache(self._find_role_limits)
        self._listed = functools.lru_cache(maxsize=512)(self._find_listing)
        self.effort = functools.lru_cache(maxsize=16)(self._find_effort)
        """The variables that stand for a `reasoning_effort`."""
        self.format = ReplyFormat()
        self.tool_support: ToolSupport = "native"
        self.tool_support = self._find_quirks()
        probe = Probe(self._after_question, ends)
        self.format = probe.text_format(lambda text: text in template.source or text in specials)
        if self.tool_support == "native":
            derived = probe.with_calls(self.format)
            self.format = derived or self.format
            self.tool_support = "native" if derived else "unsupported"
        elif self.tool_support == "generic" and (
            known := known_calls(self.format, self._try(_ASKED) or "")
        ):
            self.format = known
            self.tool_support = "native"
            self._quirks.add("calls as text")
        if override is not None:
            shown = self._after_question(calling({"qza": "Qzva"}), True) or ""
            start = "".join(override.call_openers[:1]).partition("{name}")[0].split()
            native = self.tool_support != "generic" and "".join(start) in "".join(shown.split())
            self.format = override
            self.tool_support = "native" if native else "generic"
            if not override.call_openers:
                self.tool_support = "unsupported"

    def check_tools(self) -> None:
        if self.tool_support == "unsupported":
            raise InvalidRequestError(
                "This model's chat template writes tool calls in an unsupported format. Pass "
                "Engine(..., reply_format=ReplyFormat()) to use the generic one."
            )

    def render(self, messages: Messages, tools: list[Any], variables: Mapping[str, Any]) -> str:
        if any(map(_is_about_tools, messages)):
            messages = paired(messages)
            if self.tool_support == "generic":
                messages = with_calls_as_text(messages, self.format)
        if tools and self._lists_no_tools:
            messages, tools = with_tools_listed(messages, tools, self.format), []
        regular = roles.is_regular(messages)
        limits = self._quirks & {"no system"} if regular else self._role_limits(bool(tools))
        return self._render(roles.arranged(messages, limits), tools, variables)

    def listed(self, tool: Tool) -> dict[str, Any]:
        """The tool's description, in a form of which the template shows all."""
        if self._lists_no_tools:
            return tool.description
        return self._listed(json.dumps(tool.description))

    def needs_user(self, *, tools: bool) -> bool:
        """Whether it writes a system message only if a user's follows."""
        limits = self._role_limits(tools and not self._lists_no_tools)
        return not limits.isdisjoint(("no system", "user first"))

    @property
    def _lists_no_tools(self) -> bool:
        return self.tool_support == "generic" or "hides tools" in self._quirks

    def _find_role_limits(self, tools: bool) -> set[str]:
        return roles.find_limits(
            lambda messages: self._try(*messages, tools=tools),
            self._quirks & {"no system"},
            knows_developer="developer" in self._template.source,
        )

    def _find_listing(self, text: str) -> dict[str, Any]:
        def render(description: dict[str, Any]) -> str | None:
            try:
                return self._render([_ASKED], [description], {"add_generation_prompt": True})
            except InvalidRequestError:
                return None

        return listing.listed(Tool(json.loads(text)), render)

    def _find_effort(self, level: str) -> dict[str, Any]:
        switches = {"enable_thinking": True, "thinking": True, "add_generation_prompt": True}
        return effort_variables(
            level,
            self._template.source,
            lambda variables: self._try(_ASKED, tools=False, **switches, **variables),
        )

    def _render(self, messages: Messages, tools: list[Any], variables: Mapping[str, Any]) -> str:
        given: dict[str, Any] = {"tools": tools} if tools else {}
        strftime = variables.get("strftime_now", datetime.now().strftime)
        given |= {"date_string": strftime("%d %b %Y"), "current_date": strftime("%Y-%m-%d")}
        if "functions" in self._quirks:  # FireFunction's names.
            today = strftime("%b %d %Y")
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False, indent=4)
            given |= {"functions": listed, "datetime": today}
        elif "always tools" in self._quirks:
            given["tools"] = tools
        messages = self._adapted(messages)
        text = self._template.render(
            {**self._constants, **given, **variables, "messages": messages}
        )
        return self._spliced(text, messages) if "text spliced" in self._quirks else text

    def _spliced(self, text: str, messages: Messages) -> str:
        """Some templates have no place for text before calls. It goes where it was said."""
        opener = "".join(self.format.call_openers[:1]).partition("{name}")[0]
        said = dict(message[_SPLICE] for message in messages if _SPLICE in message)
        *parts, last = _SPLICES.split(text)
        pieces = []
        for part, mark in zip(parts[::2], parts[1::2], strict=True):
            before, found, after = part.rpartition(opener or "\0")
            # A template may write the name again, with the call's result.
            pieces += [before, said.pop(mark, ""), found, after]
        return "".join(pieces) + last

    def _adapted(self, messages: Messages) -> Messages:
        adapted: Messages = []
        names: dict[Any, str] = {}
        waiting: Messages = []
        for message in messages:
            if message["role"] == "assistant":
                adapted += waiting
                first, waiting = self._assistant(message, len(adapted), names)
                adapted += first
            elif message["role"] == "tool":
                own = message.get("tool_call_id", "")
                if waiting and adapted[-1]["role"] == "tool":
                    adapted.append(waiting.pop(0))
                adapted.append(
                    {"name": names.get(own, ""), **message, "tool_call_id": self._id(own)}
                )
            else:
                adapted += waiting
                waiting = []
                if "answer first" in self._quirks and adapted and _is_about_tools(adapted[-1]):
                    adapted.append({"role": "assistant", "content": "..."})
                adapted.append(message)
        return adapted + waiting

    def _assistant(
        self, message: dict[str, Any], place: int, names: dict[Any, str]
    ) -> tuple[Messages, Messages]:
        """The message, and any calls of it that must each wait for the result before."""
        quirks = self._quirks
        message = dict(message)
        thought, calls = message.get("reasoning_content", ""), message.get("tool_calls", [])
        if calls and message["content"] and thought and "text or reasoning" in quirks:
            thought, message["content"] = f"{thought}\n\n{message['content']}", ""
        if thought or "always reasoning" in quirks:
            message |= {"reasoning_content": thought, "thinking": thought}
        if not (calls or message["content"]) and "no empty reply" in quirks:
            message["content"] = "..."  # A reply that was cut off may have left nothing.
        if not calls:
            return [message], []
        names |= {call.get("id", ""): call["function"]["name"] for call in calls}
        if "calls as text" in quirks:
            return [
                {**message, "content": message["content"] + write_calls(self.format, calls)}
            ], []
        calls = message["tool_calls"] = [self._call(call) for call in calls]
        lead = []
        if message["content"] and "text apart" in quirks:
            lead, message["content"] = [{"role": "assistant", "content": message["content"]}], ""
        elif message["content"] and "text spliced" in quirks:
            mark = f"{_SPLICE}{place};"
            calls[0]["function"]["name"] = mark + calls[0]["function"]["name"]
            message |= {_SPLICE: (mark, message["content"]), "content": ""}
        if "one call" not in quirks:
            return [*lead, message], []
        later = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
        return [*lead, {**message, "tool_calls": calls[:1]}], later

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        given = call["function"]["arguments"]
        if "text arguments" in self._quirks:
            given = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        elif not isinstance(given, dict) and "parsed arguments" in self._quirks:  # It was cut off.
            given = {"arguments": given}
        function = {**call["function"], "arguments": given}
        return {
            **call,
            "type": "function",
            "id": self._id(call.get("id", "")),
            "function": function,
        }

    def _id(self, given: str) -> str:
        if "short ids" in self._quirks and not re.fullmatch("[A-Za-z0-9]{9}", str(given)):
            return hashlib.sha256(repr(given).encode()).hexdigest()[:9]
        return given

    def _try(self, *messages: dict[str, Any], tools: bool = True, **variables: Any) -> str | None:
        listed = [tool.description for tool in TOOLS] if tools else []
        try:
            return self._render(
                list(messages), listed, {"add_generation_prompt": False, **variables}
            )
        except InvalidRequestError as error:
            if isinstance(error.__cause__, Exhausted):  # Each later trial would take as long.
                raise
            return None

    def _after_question(self, reply: dict[str, Any] | None, thinking: bool) -> str | None:
        switches = {
            "enable_thinking": thinking,
            "thinking": thinking,
            "add_generation_prompt": not reply,
        }
        tools = self.tool_support != "generic"
        text = self._try(_ASKED, *([reply] if reply else []), tools=tools, **switches)
        return text and text.rpartition(QUESTION)[2]

    def _find_quirks(self) -> ToolSupport:
        def needs(
            quirk: str, *messages: dict[str, Any], shows: str = "", tools: bool = True
        ) -> None:
            """Keep a quirk if only with it the messages are rendered, and show some text."""

            def works() -> bool:
                text = self._try(_ASKED, *messages, tools=tools)
                return text is not None and all(word in text for word in shows.split())

            if not works():
                self._quirks.add(quirk)
                if not works():
                    self._quirks.remove(quirk)

        one, result = {"qza": "Qzva"}, {"role": "tool", "content": "x", "tool_call_id": "Qzid0000a"}
        for quirk in ("functions", "always tools"):
            needs(quirk, tools=False)
        needs("always reasoning", calling(content=TEXT), tools=False)
        needs("no empty reply", {"role": "assistant", "content": ""}, _ASKED, tools=False)
        instructed = self._try({"role": "system", "content": TEXT}, _ASKED, tools=False)
        if TEXT not in (instructed or "") and self._try(_ASKED, tools=False) is not None:
            self._quirks.add("no system")
        needs("text arguments", calling(one))
        if (shown := self._after_question(calling(one), True)) is None:
            return "generic" if "tool_calls" not in self._template.source else "unsupported"
        if NAME not in shown:
            return "generic"
        if "Qzpurpose" not in (self._try(_ASKED) or ""):
            self._quirks.add("hides tools")
        foreign = calling(one)
        foreign["tool_calls"][0]["id"] = "call_0"
        needs("short ids", foreign)
        foreign["tool_calls"][0]["function"]["arguments"] = TEXT
        needs("parsed arguments", foreign, shows=TEXT)
        needs("one call", calling(one, {"qza": "Qzvb"}), result, result, shows="Qzvb")
        needs("text or reasoning", calling(one, content=TEXT, reasoning_content=THOUGHT))
        answered = (calling(one, content=TEXT), result, calling(content="x"))
        needs("text apart", *answered, shows=f"{TEXT} Qzva")
        if TEXT not in (self._try(_ASKED, *answered) or TEXT):
            self._quirks.add("text spliced")
        told = self._try(_ASKED, answered[0], {**result, "content": THOUGHT}) or ""
        if told.find(TEXT) > told.find(THOUGHT) >= 0:  # Gemma 4's would end the turn with it.
            self._quirks.add("text spliced")
        needs("answer first", calling(one), result, _ASKED)
        return "native"


def _is_about_tools(message: Mapping[str, Any]) -> bool:
    return message["role"] == "tool" or "tool_calls" in message
