"""Compile grammars with llguidance, for one vocabulary."""

import functools
import re
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from llamakv.core.errors import InvalidRequestError
from llamakv.core.options import CONSTRAINTS, Settings
from llamakv.core.reply_format import ReplyFormat
from llamakv.core.schema import MOST_CHARACTERS, Schema
from llamakv.core.threads import spawn
from llamakv.core.tools import Tool
from llamakv.core.vocabulary import Vocabulary
from llamakv.output.grammar import answer_grammar, call_grammar
from llamakv.output.listed import ListedValues
from llamakv.output.relaxing import Relaxer
from llamakv.output.spelling import Encode, Spelling, remembering

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

PLAIN = ReplyFormat(call_openers=(), call_separators=(), call_closer="")
"""For text that goes through no template."""
_REMEMBERED_TEXTS = 1024
_REMEMBERED_GRAMMARS = 32
_CONSTRAINING = (*CONSTRAINTS, "tools", "tool_choice", "parallel_tool_calls", "thinking")
"""The options that grammars are made from. They see no other."""


@dataclass(frozen=True, slots=True)
class Grammars:
    """Matchers in their first state, to be copied. None where the model is free."""

    start: "LLMatcher | None" = None
    """For the whole reply, or until it opens its reasoning."""
    answer: "LLMatcher | None" = None
    """For what follows reasoning."""
    calls: "LLMatcher | None" = None
    """For a call that the model chooses to begin."""
    closer: tuple[int, ...] = ()
    """The tokens that end reasoning."""
    greedy_tokens: Callable[[str], list[int]] = lambda text: []
    """To feed a text to a matcher. They need not be what the model would write."""
    values: ListedValues | None = None


class Compiler:
    """A compiler of grammars for one vocabulary.

    `encode` tokenizes plain text that goes on from other text.
    """

    def __init__(self, vocabulary: Vocabulary, form: ReplyFormat, encode: Encode) -> None:
        self._vocabulary = vocabulary
        markup = form.markup()
        self.markers = {
            text: token.id
            for text, token in vocabulary.specials.items()
            if len(text.strip()) > 1
            and text in markup
            and token.id not in vocabulary.end_of_generation
        }
        """The format's special tokens. Grammars and the parser take them as plain text."""
        longest_first = sorted(self.markers, key=len, reverse=True)
        split = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})").split
        encode = remembering(encode, _REMEMBERED_TEXTS)
        # No method: llguidance holds it, and the collector cannot see a cycle through native code.
        self.tokens = functools.partial(_tokenize, split, self.markers, encode)
        self._matcher = functools.lru_cache(maxsize=_REMEMBERED_GRAMMARS)(self._compile)
        self._relaxer = Relaxer(self._matchers)
        self._recent = LRUCache[Hashable, Grammars](_REMEMBERED_GRAMMARS)
        self._lock = threading.Lock()

    def close(self) -> None:
        """Free the grammars and llguidance's tokenizer, which takes 24 MB for 49,000 tokens."""
        with self._lock:
            self._recent.clear()
        self._matcher.cache_clear()
        vars(self).pop("_tokenizer", None)

    def grammars(self, form: ReplyFormat, settings: Settings) -> Grammars:
        """Slow for a new constraint or new tools, and instant without any."""
        closer = form.reasoning[1] if form.reasoning else ""
        tokens = tuple(self.tokens(closer))
        if not (settings.constrained or settings.callable_tools):
            return Grammars(closer=tokens)
        constraints = {name: getattr(settings, name) for name in _CONSTRAINING}
        key = form, *map(_as_key, constraints.values())
        with self._lock:
            grammars = self._recent.get(key)
        if grammars is None:
            grammars = self._new_grammars(form, Settings(**constraints), tokens)
            with self._lock:
                self._recent[key] = grammars
        return grammars

    def _new_grammars(
        self, form: ReplyFormat, settings: Settings, closer: tuple[int, ...]
    ) -> Grammars:
        try:
            matchers = self._relaxer.compiled(form, settings)
        except Exception as error:  # The converter of GBNF raises bare exceptions.
            named = [name for name in (*CONSTRAINTS, "tools") if getattr(settings, name)]
            cause = " ".join(re.split(r"\n\n|\n\s*\d+ \|", str(error))[0].split())
            raise InvalidRequestError(
                f"The {' or the '.join(named)} cannot be compiled: {cause.rstrip('.'):.400}. "
                "Correct it, or make it smaller."
            ) from None
        start, answer, calls = matchers
        values = ListedValues(settings, self._vocabulary, self._spelling)
        return Grammars(start, answer, calls, closer, self._tokenizer.greedy_tokenize, values)

    def _matchers(self, form: ReplyFormat, settings: Settings) -> "list[LLMatcher | None]":
        """For the start, the answer and calls."""
        closer = form.reasoning[1] if form.reasoning else ""
        gap = closer[len(closer.rstrip()) :]
        start = answer_grammar(form, settings, may_reason=settings.thinking is not False)
        answer = answer_grammar(form, settings, gap=gap) if closer else None
        calls = call_grammar(form, settings) if settings.callable_tools else None
        return [(text and self._matcher(text)) or None for text in (start, answer, calls)]

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False, max_items_in_row=20_000)
        build = functools.partial(LLMatcher, self._tokenizer, grammar, log_level=0, limits=limits)
        # llguidance recurses along each chain of references, which only a source's length bounds.
        stack = 8 + min(len(grammar), MOST_CHARACTERS) // 512
        matcher = spawn("llamakv-grammar", build, stack_mebibytes=stack).result()
        trial = matcher.deep_copy()
        trial.compute_bitmask()
        if trial.is_error():
            raise ValueError(fault_of(trial))
        return matcher

    @functools.cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._vocabulary)

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        vocabulary, tokens = self._vocabulary, self.tokens
        ends = sorted(vocabulary.end_of_generation)
        if not ends:
            raise ValueError("this model has no token that ends a reply")
        special = vocabulary.control.union(ends) - set(self.markers.values())

        class Source:
            eos_token_id = ends[0]
            bos_token_id = None
            special_token_ids = sorted(special)

            def __init__(self) -> None:
                self.tokens = [vocabulary.piece(token) for token in range(vocabulary.size)]

            def __call__(self, text: bytes) -> list[int]:
                return tokens(text.decode())

        return LLTokenizer(TokenizerWrapper(Source()), eos_token=ends)


def fault_of(matcher: "LLMatcher") -> str:
    if (error := matcher.get_error()).startswith("NoExtension"):
        return "this model has no token for what it asks"
    return error


def _as_key(option: Any) -> Hashable:
    """An option's value, in a form that keeps no type and no tool's function alive."""
    match option:
        case Schema():
            return option.text
        case Tool():
            return option.name, option.schema.text
        case tuple() | list():
            return tuple(map(_as_key, option))
    key: Hashable = option
    return key


def _tokenize(
    split: Callable[[str], list[str]],
    markers: dict[str, int],
    encode: Encode,
    text: str,
) -> list[int]:
    tokens: list[int] = []
    for n, part in enumerate(split(text)):
        tokens += [markers[part]] if n % 2 else encode(part)
    return tokens
