"""A prompt, with the continuations that are to be scored after it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from llamakv.core.errors import ContextOverflowError, InvalidRequestError
from llamakv.core.options import Settings
from llamakv.prompt.inputs import ChatInput, TextInput
from llamakv.prompt.length import announce
from llamakv.prompt.prompt import Prompt

if TYPE_CHECKING:
    from llamakv.prompt.builder import PromptBuilder

_MOST_TOKENS = 1 << 18


@dataclass(frozen=True, slots=True)
class ScoredInput:
    """Each continuation is tokenized alone, so the prompt's tokens are the same for all."""

    prompt: ChatInput | TextInput
    continuations: tuple[str | list[int], ...]
    classifies: bool
    """Whether the continuations are labels, of which one is to be chosen."""

    def build(self, builder: "PromptBuilder", settings: Settings) -> Prompt:
        announce(sum(map(len, self.continuations)))
        prompt = self._start(builder, settings)
        context = builder.context(settings)
        most = max(_MOST_TOKENS, context)
        continuations = []
        total = 0
        for n, given in enumerate(self.continuations):
            tokens = self._tokens(builder, settings, given, after=prompt.tokens[-1])
            if not tokens:
                raise InvalidRequestError(f"Continuation {n} has no tokens. Pass some text.")
            if len(prompt.tokens) + len(tokens) > context:
                raise ContextOverflowError(
                    f"The prompt's {len(prompt.tokens):,} tokens and the {len(tokens):,} of "
                    f"continuation {n} do not fit in {context:,}. Score it in parts, or raise the "
                    "context."
                )
            if (total := total + len(tokens)) > most:
                raise InvalidRequestError(
                    f"The continuations have over {most:,} tokens. Pass fewer at a time."
                )
            continuations.append(tokens)
        labels = tuple(map(str, self.continuations)) if self.classifies else ()
        return replace(prompt, continuations=continuations, labels=labels)

    def _start(self, builder: "PromptBuilder", settings: Settings) -> Prompt:
        given, tokenizer = self.prompt, builder.tokenizer
        if isinstance(given, TextInput):
            vocabulary = tokenizer.vocabulary
            start = vocabulary.eos if vocabulary.bos is None else vocabulary.bos
            if given.given == "" and start is not None:  # A text's first token must follow one.
                given = replace(given, given=[start])
            return given.build(builder, settings)
        prompt = given.build(builder, settings)
        if prompt.section == "text":
            return prompt
        # A continuation is the answer, so it comes after all that the format puts before one.
        form = builder.reply_format
        closer = form.reasoning[1] if form.reasoning and prompt.section == "reasoning" else ""
        lead = closer + "".join(form.text_openers[:1])
        tokens = prompt.tokens + tokenizer.encode_marked(lead, escaped=False, first=False)
        return replace(prompt, tokens=tokens)

    def _tokens(
        self, builder: "PromptBuilder", settings: Settings, given: str | list[int], after: int
    ) -> list[int]:
        tokenizer = builder.tokenizer
        if not isinstance(given, str):
            return tokenizer.check(given)
        builder.check_characters(len(given), settings)
        text = self.prompt if isinstance(self.prompt, TextInput) else None
        begins = text is not None and text.given == ""
        space = begins or (
            after in tokenizer.markers.ids
            and tokenizer.vocabulary.space_after_special
            and not given.startswith(" ")
        )
        if text is not None and text.parse_special:
            return tokenizer.encode_marked(given, escaped=False, first=space)
        return tokenizer.encode_plain(given, leading_space=space)
