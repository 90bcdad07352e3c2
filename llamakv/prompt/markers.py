"""Keep the template's special tokens apart from text that merely spells one.

Before rendering, the first character of anything that could start a marker is replaced by an
escape. Markers left in the rendered text are therefore the template's own.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

from llamakv.core.vocabulary import Vocabulary

# A rare but printable character, so that `tojson`, `repr` and `trim` leave it alone.
ESCAPE = "\u2e3b"
_ESCAPED = re.compile(f"{ESCAPE}([0-9]{{1,6}}|10[0-9]{{5}}|110[0-9]{{4}});")
_BRACKETED = re.compile(r"[<\[].+[>\]]")
# Gemma has user-defined tokens for these, and they are ordinary text to it.
_HTML = re.compile(
    r"</?(table|caption|thead|tbody|tfoot|tr|th|td|h[1-6]|blockquote|strong|em|b|i|u|s|sub|sup"
    r"|code|a|html|body|img|span|bbox|ul|li|div|iframe|footer)>"
)


class Markers:
    """The special tokens that give a conversation its structure."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = {
            text: token
            for text, token in vocabulary.specials.items()
            if text.strip()
            and (token.control or (_BRACKETED.fullmatch(text) and not _HTML.fullmatch(text)))
        }
        self.ids = frozenset(token.id for token in self.tokens.values())
        self.pattern = re.compile(f"({_any_of(self.tokens)})")
        # Escaping every opening bracket also covers a marker that the template itself would put
        # together, by joining two texts or by deleting something from the middle of one.
        brackets = {text[0] for text in self.tokens if not text[0].isalnum() and text[0] != ";"}
        self._unsafe = re.compile(_any_of({ESCAPE, *brackets, *self.tokens}, shortest=True))
        control = (text for text, token in self.tokens.items() if token.control)
        self._control = re.compile(_any_of({ESCAPE, *control}, shortest=True))

    def escape(self, value: Any, *, control_only: bool = False) -> Any:
        """`value` with every string in it made harmless.

        `control_only` is for the model's own words, in which templates look for `</think>`.
        """
        if isinstance(value, str):
            return (self._control if control_only else self._unsafe).sub(_escape_match, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1])), text) if ESCAPE in text else text


def restore_ascii_escapes(json_text: str) -> str:
    """Undo what `json.dumps(ensure_ascii=True)` does to our escapes."""
    return re.sub(r"\\\\|\\u2e3b", lambda m: ESCAPE if m[0][1] == "u" else m[0], json_text)


def _escape_match(match: re.Match[str]) -> str:
    return f"{ESCAPE}{ord(match[0][0])};{match[0][1:]}"


def _any_of(texts: Iterable[str], *, shortest: bool = False) -> str:
    """A pattern shaped like a trie: a vocabulary can have thousands of special tokens."""
    texts = list(texts)
    # A call for each character of a long marker would overflow the stack.
    if shared := os.path.commonprefix(texts):  # noqa: RUF071
        return re.escape(shared) + _any_of((t[len(shared) :] for t in texts), shortest=shortest)
    tails: dict[str, list[str]] = {}
    for text in texts:
        tails.setdefault(text[:1], []).append(text[1:])
    may_end = tails.pop("", None) is not None
    if may_end and (shortest or not tails):
        return ""
    branches = [re.escape(c) + _any_of(rest, shortest=shortest) for c, rest in tails.items()]
    if len(branches) == 1 and not may_end:
        return branches[0]
    return f"(?:{'|'.join(branches) or '(?!)'}){'?' if may_end else ''}"
