"""Tell a reply's speech from its reasoning and tool calls, by their delimiters."""

from collections.abc import Iterator

_TO_THE_END = "\0\0"
_BLOCKS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>": "<channel|>",
    "<|channel|>": "final<|message|>",
    "<tool_call>": "</tool_call>",
    "<|tool_call>": "<tool_call|>",
    "<|tool_call_start|>": "<|tool_call_end|>",
    "<|START_ACTION|>": "<|END_ACTION|>",
    "<function=": "</function>",
    "<\uff5ctool\u2581calls\u2581begin\uff5c>": _TO_THE_END,
    "<|tool_calls_section_begin|>": _TO_THE_END,
    "<|python_tag|>": _TO_THE_END,
    "[TOOL_CALLS]": _TO_THE_END,
}
_STARTS = {opener[:n] for opener in _BLOCKS for n in range(len(opener))}


class Speech:
    """Yields text to be spoken, and for each block the number of characters to pass over."""

    def __init__(self) -> None:
        self._closer = self._recent = ""
        self._held: list[tuple[str, bool]] = []

    def push(self, text: str, *, shown: bool = True) -> Iterator[str | int]:
        """Text that is not `shown`, such as a control token's, has no place in the reply."""
        spoken = ""
        for character in text:
            if self._closer:
                self._recent = (self._recent + character)[-len(self._closer) :]
                self._closer = "" if self._recent == self._closer else self._closer
                yield int(shown)
                continue
            self._held.append((character, shown))
            while (held := "".join(c for c, _ in self._held)) not in _STARTS:
                if held in _BLOCKS:
                    yield spoken
                    yield sum(counts for _, counts in self._held)
                    spoken, self._closer, self._recent, self._held = "", _BLOCKS[held], "", []
                else:
                    first, counts = self._held.pop(0)
                    spoken += first * counts
        yield spoken

    def flush(self) -> str:
        held, self._held = self._held, []
        return "".join(character for character, shown in held if shown)


def left_open(prompt_end: str, *, anywhere: bool) -> str:
    """The opener of the block that a prompt has begun for the model, if any.

    It must come last, unless the text is `anywhere` the model's own.
    """
    for opener, closer in _BLOCKS.items():
        _, found, after = prompt_end.rpartition(opener)
        if found and (closer not in after if anywhere else not after.strip()):
            return opener
    return ""
