"""Tell what was entered in a chat: a command or a message, of one line or several."""

import re
from collections.abc import Iterable, Iterator

from llamakv.core.errors import InvalidRequestError

QUOTES = '"""'
# "/etc/hosts" and "/* note */" start a message.
_COMMAND = re.compile(r"/[^/*]*")
_OPENING = re.compile(rf"\s*(?:/\w+\s+)?{QUOTES}")


def is_open(text: str) -> bool:
    """Whether it starts with triple quotes that have yet to be closed."""
    return _OPENING.match(text) is not None and text.count(QUOTES) % 2 == 1


def joined(lines: Iterable[str]) -> Iterator[str]:
    """Each line, but for those in triple quotes, which come as one."""
    block: list[str] = []
    quotes = 0
    for line in lines:
        if not block and not is_open(line):
            yield line
            continue
        block.append(line)
        quotes += line.count(QUOTES)
        if quotes % 2 == 0 and line.rstrip().endswith(QUOTES):
            yield "\n".join(block)
            block = []
    if block:
        raise InvalidRequestError(
            f"The input ended inside {QUOTES}, so that message was not sent. End it with {QUOTES}."
        )


def command_in(text: str) -> tuple[str, str] | None:
    """Its name and its argument."""
    name, *rest = text.split(maxsplit=1) or [""]
    return (name.lower(), "".join(rest).strip()) if _COMMAND.fullmatch(name) else None


def unquoted(text: str) -> str:
    bare = text.strip()
    if len(bare) >= 2 * len(QUOTES) and bare.startswith(QUOTES) and bare.endswith(QUOTES):
        return bare.removeprefix(QUOTES).removesuffix(QUOTES).strip("\n")
    return text
