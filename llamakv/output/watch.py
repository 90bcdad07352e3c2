"""The delimiters that end each section of a reply."""

import functools
import re

from llamakv.core.reply_format import SLOT, TAG, ReplyFormat, reasoning_pairs, units
from llamakv.output.delimiters import Context, Delimiters

_UNQUOTED = "(?<!`)"
_NOT_MENTIONED = rf"{_UNQUOTED}(?<![\w,] )"
"""Neither after a backtick nor in the middle of a sentence."""


class Watch:
    """What ends each section, for one format and the names of its tools."""

    def __init__(
        self, form: ReplyFormat, names: tuple[str, ...], stray: tuple[str, ...], eager: bool
    ) -> None:
        wrappers = [("open", text) for text in form.text_openers]
        wrappers += [("close", text) for text in form.text_closers]
        openers = form.call_openers if names else ()
        triggers = [(text, _trigger(form, text, eager)) for text in openers]
        noise = [("stray", text) for text in stray]
        pairs = reasoning_pairs(form)
        blocks = [("reasoning", opener) for opener, _ in pairs]
        self.opener = Delimiters(blocks)
        blocks += [("close", closer) for _, closer in pairs]
        calls = [("call", trigger) for _, trigger in triggers]
        self.start = Delimiters([*blocks, *wrappers, *calls, *noise], names)
        # Text may mention <think>, but it has no reason to hold a control token.
        reopened = [block for block in blocks if block[1].strip().startswith(stray)]
        tagged = [(kind, text) for kind, text in wrappers if _is_tagged(text)]
        calls = [("call", trigger) for text, trigger in triggers if _is_tagged(text)]
        # A call's tag that begins no call is kept in reasoning, and where text mentions it.
        of_calls = [text for text in stray if text not in form.markup(calls=False)]
        unmentioned = [("stray", Context(text, _NOT_MENTIONED)) for text in of_calls]
        others = [("stray", text) for text in stray if text not in of_calls]
        self.text = Delimiters([*reopened, *tagged, *calls, *unmentioned, *others], names)
        self.noise = Delimiters(noise)
        # A model may call without closing its reasoning, but it may also think about a call.
        whole = [("call", Context(text, _NOT_MENTIONED)) for text in openers if _is_tagged(text)]
        ends = [("answer", closer) for _, closer in pairs]
        self.reasoning = Delimiters([*ends, *whole, *others], names)


watch_for = functools.lru_cache(maxsize=64)(Watch)


def _is_tagged(delimiter: str) -> bool:
    """Bare JSON, or a bare word, is markup only where a reply or a part of it begins."""
    return delimiter.lstrip()[0] in "<>[]" or "```" in delimiter


def _trigger(form: ReplyFormat, opener: str, eager: bool) -> Context:
    """What shows that a call has begun, early enough for the grammar to hold it to a tool."""
    start = _distinct_start(form, opener)
    rest = opener.lstrip().removeprefix(start).lstrip(" ")
    if eager or "{name}" in start or not rest.strip():
        return Context(start, "" if eager else _UNQUOTED)
    # Text may quote a tag, so the call must also go on as its opener does.
    if SLOT.match(rest):
        return Context(start, _UNQUOTED, (r"\w",))
    first = re.escape(rest.lstrip()[0])
    return Context(start, _UNQUOTED, (" {0,4}", f"[\\n{first}]"))


def _distinct_start(form: ReplyFormat, opener: str) -> str:
    """The shortest start of a call's opener that can be no other markup."""
    others = ["".join(text.split()) for text in form.markup(calls=False).split("\0")]
    start, marked = "", False
    for unit in units(opener.lstrip()):
        marked = marked or "{name}" in start or bool(TAG.fullmatch(unit))
        start += unit
        squeezed = "".join(start.split())
        if marked and not unit.isspace() and not any(o.startswith(squeezed) for o in others):
            break
    return start
