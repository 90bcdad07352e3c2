"""Find the texts and arguments of a history that a template leaves out, and log them."""

import functools
import logging
import re
from collections.abc import Callable

from llamakv.core.errors import InvalidRequestError
from llamakv.prompt.markers import ESCAPE
from llamakv.prompt.template.generic import Messages

_logger = logging.getLogger("llamakv")
_TAG = re.compile(f"{ESCAPE}![0-9]+;")


def log_losses(messages: Messages, render: Callable[[Messages], str], source: str) -> None:
    """Render the history with a tag after each text and key. `source` is the template's."""
    meanings: dict[str, str] = {}

    def tagged(text: str, meaning: str) -> str:
        tag = f"{ESCAPE}!{len(meanings)};"
        meanings[tag] = meaning
        return text + tag

    copies = []
    for message in messages:
        copy = dict(message)
        if text := message["content"].rstrip():
            copy["content"] = tagged(text, f"the text of a message whose role is {copy['role']!r}")
        for n, call in enumerate(message.get("tool_calls", ())):
            if isinstance(given := call["function"]["arguments"], dict):
                keyed = {tagged(key, "an argument of a call"): v for key, v in given.items()}
                copy["tool_calls"] = calls = copy["tool_calls"][:]
                calls[n] = {**call, "function": {**call["function"], "arguments": keyed}}
        copies.append(copy)
    try:
        shown = set(_TAG.findall(render(copies)))
    except InvalidRequestError:  # It reads the texts, and did take them without tags.
        return
    for meaning in {meaning for tag, meaning in meanings.items() if tag not in shown}:
        _warn_once(meaning, source)


@functools.lru_cache(maxsize=64)
def _warn_once(meaning: str, _source: str) -> None:
    _logger.warning(
        "The chat template leaves out %s, so the model does not see it. Change the messages, or "
        "pass another template as Engine(..., chat_template=...).",
        meaning,
    )
