"""Work out a reply format, by rendering replies with known contents and comparing them."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from llamakv.core.reply_format import TAG, ReplyFormat, units
from llamakv.core.results import ToolCall
from llamakv.core.tools import checked_tools
from llamakv.output.parser import Parser
from llamakv.prompt.template.habits import with_habits

QUESTION = "Qzquestion"
TEXT = "Qztext"
THOUGHT = "Qzthought"
NAME = "qzname"
_OTHER = "qzother"
_IDS = ("Qzid0000a", "Qzid0000b")
_NUMBER = 7351
_TYPES = {"qza": "string", "qzb": "string", "qzn": "integer", "qzo": "array"}
TOOLS = checked_tools(
    [
        {
            "name": name,
            "description": "Qzpurpose",
            "parameters": {
                "properties": {key: {"type": t, "description": "x"} for key, t in _TYPES.items()},
                "required": [],
            },
        }
        for name in (NAME, _OTHER)
    ]
)
_LONGEST_CLOSER = 200
_JSON = re.compile(r'\{\s*"qza"\s*:\s*"Qzva"\s*\}')
_ELEMENT = re.compile(r"<qza>Qzva(?P<prefix>.*?)</qza>")
# Pairs that templates mention, or vocabularies hold, without any history showing them.
_REASONING = (("<think>", "\n</think>\n\n"), ("[THINK]", "[/THINK]"))

Render = Callable[[dict[str, Any] | None, bool], str | None]
"""What follows the question: with this reply, or the prompt for one; with thinking on or off."""


def calling(*arguments: dict[str, Any], **fields: str) -> dict[str, Any]:
    calls = [
        {"id": own, "type": "function", "function": {"name": name, "arguments": given}}
        for own, name, given in zip(_IDS, (NAME, _OTHER), arguments, strict=False)
    ]
    return {
        "role": "assistant",
        "content": "",
        **fields,
        **({"tool_calls": calls} if calls else {}),
    }


class Probe:
    """An experiment on a template, which finds its reply format.

    `ends` are the texts of the tokens at which a model stops.
    """

    def __init__(self, render: Render, ends: Collection[str]) -> None:
        self._ends = ends
        replies = (render(m, True) for m in (calling(content=TEXT), calling({"qza": "Qzva"})))
        shown = [text for text in replies if text is not None]
        # Command R+ ends every history with a turn of instructions, which is no part of a reply.
        trailer = _common_end(shown) if len(shown) > 1 else ""
        trailer *= len(trailer) > _LONGEST_CLOSER

        def without_trailer(reply: dict[str, Any] | None, thinking: bool) -> str | None:
            text = render(reply, thinking)
            return text and text.replace(trailer, "")

        self._render = without_trailer
        prompt = self._render(None, True) or ""
        self._header = _common_start([prompt, *(text.replace(trailer, "") for text in shown)])
        self._opened = prompt[len(self._header) :]
        self._reasoning: tuple[str, str] | None = None

    def text_format(self, mentions: Callable[[str], bool]) -> ReplyFormat:
        """All but the calls."""
        before, found, after = self._reply(calling(content=TEXT)).partition(TEXT)
        known = (
            pair for pair in _REASONING if mentions(pair[1].strip()) or pair[0] in self._opened
        )
        self._reasoning = (self._shown_reasoning(before) if found else None) or next(known, None)
        opener = self._after_reasoning(before) * bool(found)
        closer = self._until_end(after).rstrip()
        prompted = (self._header + self._opened).rstrip().endswith(opener.strip())
        return ReplyFormat(
            reasoning=self._reasoning,
            text_openers=() if prompted else (opener,),
            text_closers=(closer,) if TAG.search(closer) and len(closer) < _LONGEST_CLOSER else (),
        )

    def with_calls(self, form: ReplyFormat) -> ReplyFormat | None:
        """None unless calls in the derived format read back as they were rendered."""
        try:
            form = self._derive_calls(form)
        except ValueError:
            return None
        wanted = {"qza": "a b", "qzn": 7, "qzo": [{"k": "v"}, 1.5, True]}
        count = 1 + bool(form.call_separators)
        section: Any = "reasoning" if self._header_opens() else "start"
        parser = Parser(form, TOOLS, section)
        text = self._until_end(self._reply(calling(*[wanted] * count)))
        parts = parser.push(text) + parser.finish(cut=False)
        read = [part.arguments for part in parts if isinstance(part, ToolCall)]
        return form if read == [wanted] * count else None

    def _reply(self, message: dict[str, Any]) -> str:
        return (self._render(message, True) or "").removeprefix(self._header)

    def _until_end(self, text: str) -> str:
        return text[: min((text.find(end) for end in self._ends if end in text), default=None)]

    def _header_opens(self) -> bool:
        pair = self._reasoning
        return pair is not None and self._header.rstrip().endswith(pair[0].strip())

    def _after_reasoning(self, text: str) -> str:
        """Without the empty block that many templates write."""
        if self._reasoning is None:
            return text
        opener, closer = self._reasoning
        before, found, after = text.partition(closer.strip())
        empty = found and before.replace(THOUGHT, "").strip() in ("", opener.strip())
        return after.removeprefix(closer[len(closer.rstrip()) :]) if empty else text

    def _shown_reasoning(self, plain: str) -> tuple[str, str] | None:
        opener, found, rest = self._reply(
            calling(content=TEXT, reasoning_content=THOUGHT)
        ).partition(THOUGHT)
        closer = rest.partition(TEXT)[0]
        if not found:  # Some templates keep it only beside a call.
            opener, found, rest = self._reply(calling({}, reasoning_content=THOUGHT)).partition(
                THOUGHT
            )
            closer = rest[: tag.end()] if (tag := TAG.search(rest)) else ""
        elif plain.strip() and closer.removesuffix(plain).strip():
            closer = closer.removesuffix(plain)
        if not opener.strip() and closer.strip():
            opener = (
                self._opened
                if self._opened.strip()
                else self._last_of_header(plain, closer) + opener
            )
        return (opener, closer) if found and opener.strip() and closer.strip() else None

    def _last_of_header(self, plain: str, closer: str) -> str:
        """The opener, where every reply has one, or where the reasoning comes without any."""
        same = len(self._header)
        if not TAG.fullmatch(closer.strip()):  # It has several tags, and thinking off changes them.
            same = len(_common_start([self._header, self._render(None, False) or ""]))
        unopened = not plain and TAG.fullmatch(closer)  # Qwen3-ASR names the language first.
        starts = [tag.start() for tag in TAG.finditer(self._header) if tag.start() <= same]
        return (
            self._header[starts[-1] :] if starts and (closer.strip() in plain or unopened) else ""
        )

    def _calls(self, *arguments: dict[str, Any], **fields: str) -> str:
        text = self._until_end(self._reply(calling(*arguments, **fields)))
        text = self._after_reasoning(text.partition(TEXT)[2] if "content" in fields else text)
        text = re.sub("|".join(_IDS), "{id}", re.sub(f"{NAME}|{_OTHER}", "{name}", text))
        return re.sub(r'(?<=[":])[012](?=["<])', "{index}", text)

    def _derive_calls(self, form: ReplyFormat) -> ReplyFormat:
        one = {"qza": "Qzva"}
        text = self._calls(one)
        if found := _JSON.search(text):
            written = found[0]
        elif found := _ELEMENT.search(text):
            form, written = self._elements(form, found["prefix"]), found["prefix"] + found[0]
        else:
            form, written = self._listed_arguments(form, text)
        opener, closer = text.split(written)
        if len(closer) > _LONGEST_CLOSER:
            raise ValueError("the turn does not end after its calls")
        two = self._calls(one, one).split(written)
        others = (self._calls(one, content=TEXT), self._calls(one, reasoning_content=THOUGHT))
        openers = [opener, *(other.split(written)[0] for other in others if written in other)]
        return with_habits(
            replace(
                form,
                call_openers=_distinct(text for text in openers if "{name}" in text),
                call_separators=(two[1],) if len(two) == 3 else (),
                call_closer=closer.rstrip(),
            )
        )

    def _elements(self, form: ReplyFormat, prefix: str) -> ReplyFormat:
        """The format with arguments whose tags are their keys, and may have a prefix."""
        pattern = f"{prefix}<{{key}}>{{value}}{prefix}</{{key}}>"
        item = re.search(rf"<qzo>.*<(\w+)>{_NUMBER}", self._calls({"qzo": [_NUMBER]}))
        item_key = item[1] if item else None
        return replace(form, argument=pattern, string_argument=pattern, item_key=item_key)

    def _listed_arguments(self, form: ReplyFormat, one: str) -> tuple[ReplyFormat, str]:
        """The format with its arguments' layout, and how that writes the argument in `one`."""
        before, middle, after = re.split("qza|Qzva", one)
        between = re.split("Qzva|qzb", self._calls({"qza": "Qzva", "qzb": "Qzvb"}))[1]
        tail = _common_start([between, after])
        head = _common_end([before, between[len(tail) :]])
        closer = after[len(tail) :].rstrip()
        shapes = []
        for key, value in (("qzn", _NUMBER), ("qzo", [_NUMBER])):
            _, own_middle, rest = re.split(f"{key}|\\[?{_NUMBER}\\]?", self._calls({key: value}))
            shapes.append(f"{head}{{key}}{own_middle}{{value}}{rest.rstrip().removesuffix(closer)}")
        other = shapes[0] if shapes[0] == shapes[1] else shapes[0].replace("number", "{type}")
        string = f"{head}{{key}}{middle}{{value}}{tail}"
        quoted = string == other.replace("{value}", f"{tail}{{value}}{tail}")
        return replace(
            form,
            argument=other,
            string_argument=None if quoted else string,
            argument_separator=between[len(tail) : len(between) - len(head)],
            cdata="<![CDATA[" in self._calls({"qza": "a<b"}),
            quote=tail if quoted and tail not in "'\"" else None,
        ), f"{head}qza{middle}Qzva{tail}"


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    found: dict[str, str] = {}
    for text in texts:
        found.setdefault(text.strip(), text)
    if not found:
        raise ValueError("no call names its tool")
    return tuple(found.values())


def _common_start(texts: list[str]) -> str:
    rows = zip(*map(units, texts), strict=False)
    return "".join(row[0] for row in takewhile(lambda row: len(set(row)) == 1, rows))


def _common_end(texts: list[str]) -> str:
    rows = zip(*(reversed(units(text)) for text in texts), strict=False)
    return "".join(reversed([row[0] for row in takewhile(lambda row: len(set(row)) == 1, rows)]))
