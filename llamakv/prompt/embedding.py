"""Texts to embed, and pairs to score, to tokens."""

import re
from typing import Any

from llamakv.core.bounds import is_collection
from llamakv.core.embedding import Framing, Reading, ReadText
from llamakv.core.errors import ContextOverflowError, InvalidRequestError
from llamakv.prompt.tokenizer import Tokenizer

_SLOT = re.compile(r"\{(query|document)\}")
_CHARACTERS_PER_TOKEN = 8
# A cut in a text changes only the tokens just before it.
_MARGIN = 128


class EmbeddingPrompts:
    """Frames texts as the model wants them, and holds them to its limit."""

    def __init__(self, tokenizer: Tokenizer, framing: Framing, limit: int, can_grow: bool) -> None:
        """`can_grow` says that `limit` is n_ctx's, and not the model's."""
        self._tokenizer = tokenizer
        self._framing = framing
        self._limit = limit
        self._can_grow = can_grow
        # Whitespace and unknown words can make a text far longer than its tokens, hence the slack.
        self._most_characters = limit * max(tokenizer.vocabulary.longest_piece, 128)

    def read(self, inputs: list[Any], first: int, reading: Reading) -> list[ReadText]:
        """Check and tokenize the inputs, which are numbered from `first`."""
        query = reading.query
        if query is not None and len(query) > self._most_characters:
            raise self._long_query(f"{len(query):,} characters")
        query_tokens = [] if query is None else self._encode(query)
        texts = []
        for number, given in enumerate(inputs, first):
            if not isinstance(given, str):
                text = self._ids(given, number, reading)
            elif len(given) > self._most_characters and not reading.truncate:
                raise self._overflow(number, f"{len(given):,} characters", reading)
            elif query is None:
                text = self._single(given, reading)
            elif self._framing.pair_template is None:
                text = self._pair(query_tokens, given, reading)
            else:
                text = self._filled(self._framing.pair_template, query, given, reading)
            if not text.tokens:
                raise InvalidRequestError(f"Input {number} is empty. Leave it out.")
            if len(text.tokens) > self._limit:
                raise self._overflow(number, f"{len(text.tokens):,} tokens", reading)
            texts.append(text)
        return texts

    def unpooled(self, reading: Reading) -> int:
        """How many of each text's first tokens are left out of its mean."""
        prompt = self._framing.prompt(reading.input_type)
        if self._framing.pools_prompt or not prompt:
            return 0
        return len(self._framing.before) + len(self._encode(prompt))

    def _ids(self, given: Any, number: int, reading: Reading) -> ReadText:
        if reading.query is not None or not is_collection(given):
            fix = "text or a list of token ids" if reading.query is None else "text"
            raise InvalidRequestError(f"Input {number} is {type(given).__name__}. Pass {fix}.")
        if reading.input_type and self._framing.prompt(reading.input_type):
            raise InvalidRequestError(
                f"Input {number} is token ids, which get no prompt. Pass text, or no input_type."
            )
        tokens, after = self._tokenizer.check(given), list(self._framing.after)
        return self._cut(
            tokens, after if tokens[len(tokens) - len(after) :] == after else [], reading
        )

    def _single(self, text: str, reading: Reading) -> ReadText:
        framing = self._framing
        own = self._encode(self._enough(framing.prompt(reading.input_type) + text, reading))
        return self._cut([*framing.before, *own, *framing.after], list(framing.after), reading)

    def _pair(self, query: list[int], text: str, reading: Reading) -> ReadText:
        """As in transformers, the longer of the two is cut first."""
        framing = self._framing
        own = self._encode(self._enough(text, reading))
        frame = len(framing.before) + len(framing.between) + len(framing.after)
        room = self._most(reading, frame + 1) - frame
        truncated = bool(reading.truncate) and len(query) + len(own) > room
        if truncated:
            half = (room + (len(query) > len(own))) // 2
            query = query[: max(room - len(own), half)]
            own = own[: room - len(query)]
        elif len(query) >= room:
            raise self._long_query(f"{len(query):,} tokens")
        tokens = [*framing.before, *query, *framing.between, *own, *framing.after]
        return ReadText(tokens, truncated)

    def _filled(self, template: str, query: str, text: str, reading: Reading) -> ReadText:
        escape = self._tokenizer.markers.escape
        values = {"query": escape(query), "document": escape(self._enough(text, reading))}

        def encode(part: str, *, first: bool = True) -> list[int]:
            filled = _SLOT.sub(lambda slot: values[slot[1]], part)
            return self._tokenizer.encode_marked(filled, escaped=True, first=first)

        tokens = encode(template)
        if len(tokens) <= self._most(reading, 0):
            return ReadText(tokens)
        before, _, after = template.rpartition("{document}")
        ending = encode(after, first=False)
        if (fixed := len(encode(before)) + len(ending)) >= self._limit:
            raise self._long_query(f"{fixed:,} tokens with the model's prompt")
        self._most(reading, fixed)
        return self._cut(tokens, ending, reading)

    def _cut(self, tokens: list[int], ending: list[int], reading: Reading) -> ReadText:
        most = self._most(reading, len(self._framing.before) + len(ending))
        if not reading.truncate or len(tokens) <= most:
            return ReadText(tokens)
        return ReadText(tokens[: most - len(ending)] + ending, truncated=True)

    def _most(self, reading: Reading, frame: int) -> int:
        """The tokens that an input may have. Raises if `truncate` leaves room only for `frame`."""
        if isinstance(reading.truncate, bool):
            return self._limit
        if reading.truncate <= frame:
            raise InvalidRequestError(
                f"truncate={reading.truncate} leaves no room for text. Pass over {frame:,}."
            )
        return min(reading.truncate, self._limit)

    def _enough(self, text: str, reading: Reading) -> str:
        """A start of the text that has more tokens than will be kept, or all of it."""
        wanted = self._most(reading, 0) + _MARGIN
        length = wanted * _CHARACTERS_PER_TOKEN
        while reading.truncate and length < len(text):
            if len(self._encode(text[:length])) > wanted:
                return text[:length]
            length *= 4
        return text

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_plain(text, leading_space=True)

    def _overflow(self, number: int, size: str, reading: Reading) -> ContextOverflowError:
        paired, verb = ("", "embedded") if reading.query is None else (" with the query", "scored")
        return ContextOverflowError(
            f"Input {number} has {size}{paired}, but at most {self._limit:,} tokens can be {verb}. "
            f"Split it into shorter texts{', raise n_ctx' if self._can_grow else ''}, or have its "
            "end cut off: pass truncate=True, or start the server with --auto-truncate."
        )

    def _long_query(self, size: str) -> ContextOverflowError:
        return ContextOverflowError(
            f"The query has {size}, which leaves no room for a text among {self._limit:,} tokens. "
            f"Shorten it{', or raise n_ctx' if self._can_grow else ''}."
        )
