"""Find the media among a message's parts, and leave a placeholder for each in its text."""

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from llamakv.core.errors import InvalidRequestError

Kind = Literal["image", "audio", "video"]

PARTS = "llamakv.media"
"""The key under which a normalized message has its parts, by placeholder."""

# No caller knows it, so no text can pass for a picture. Templates leave letters and digits alone.
_SECRET = f"m{os.urandom(12).hex()}"
PLACEHOLDER = re.compile(f"({_SECRET}[0-9]+x[0-9]+x)")

_TYPES: dict[str, tuple[Kind, str]] = {
    "image_url": ("image", "image_url"),
    "input_image": ("image", "image_url"),
    "input_audio": ("audio", "input_audio"),
    "audio_url": ("audio", "audio_url"),
    "video_url": ("video", "video_url"),
}
_SIGNATURES: dict[str, bytes] = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM....\0\0",
    "audio/wav": rb"RIFF....WAVE",
    "audio/flac": rb"fLaC",
    "audio/ogg": rb"OggS",
    "audio/mp4": rb"....ftypM4A",
    "audio/mpeg": rb"ID3|\xff[\xe0-\xff]",
    "video/mp4": rb"....ftyp(?!hei|avi|mif)",
    "video/webm": rb"\x1a\x45\xdf\xa3",
    "video/avi": rb"RIFF....AVI ",
}


@dataclass(frozen=True, slots=True)
class Part:
    """A piece of media in a message, which has not been read yet."""

    kind: Kind | None
    """None if only its bytes can tell."""
    source: str | bytes | Path
    name: str
    """What errors call it."""
    content: list[Any]
    index: int

    def kind_of(self, data: bytes) -> Kind:
        found: Any = self.kind or media_type(data).partition("/")[0]
        if not found:
            raise self.error(
                "is in no format that llamakv recognizes. Pass PNG, JPEG, WebP, GIF or BMP; "
                "WAV, MP3, FLAC, Ogg or M4A; or MP4, WebM or AVI"
            )
        kind: Kind = found
        return kind

    def settle(self, data: bytes) -> None:
        """Put what was read in the history, where a file that changes later cannot alter it."""
        if not (isinstance(self.source, bytes) or is_inline(self.source)):
            self.content[self.index] = _inline(self.kind_of(data), data)

    def error(self, fault: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self.name} {fault}.")


def is_inline(source: object) -> bool:
    return isinstance(source, str) and source[:5].lower() == "data:"


def media_type(data: bytes) -> str:
    """By its first bytes. Empty if unknown."""
    return next((name for name, start in _SIGNATURES.items() if re.match(start, data, re.S)), "")


def join(content: list[Any], message: int) -> tuple[str, dict[str, Part]]:
    """A list of parts as one text. Only neighbouring texts get a line break between them."""
    text = []
    parts = {}
    after_text = False
    for index, part in enumerate(content):
        where = f"messages[{message}]['content'][{index}]"
        if _is_text(part) and not isinstance(part := part.get("text"), str):
            raise InvalidRequestError(f"{where} is a part of type 'text'. Give it a 'text'.")
        if isinstance(part, str):
            text.append(f"\n{part}" if after_text else part)
        else:
            text.append(f"{_SECRET}{message}x{index}x")
            parts[text[-1]] = Part(*_describe(part, where), content, index)
        after_text = isinstance(part, str)
    return "".join(text), parts


def rejoin(text: str, parts: object, message: int) -> tuple[str, dict[str, Part]]:
    """For a message that may have been joined before, at another place in a list."""
    if not (isinstance(parts, dict) and all(isinstance(part, Part) for part in parts.values())):
        return text, {}
    names = {old: f"{_SECRET}{message}x{part.index}x" for old, part in parts.items()}
    text = PLACEHOLDER.sub(lambda old: names[old[0]], text)
    return text, {names[old]: part for old, part in parts.items()}


def to_json(part: Any) -> Any:
    """A part with its bytes as a data URL. A path that was never read becomes a file URL."""
    if isinstance(part, str) or _is_text(part):
        return part
    kind, source, _ = _describe(part, "")
    if isinstance(source, bytes):
        return _inline(kind or media_type(source).partition("/")[0] or "image", source)
    return part if isinstance(source, str) else _linked(kind or "image", source.as_uri())


def _is_text(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text"


def _describe(part: object, where: str) -> tuple[Kind | None, str | bytes | Path, str]:
    if isinstance(part, bytes | Path):
        return None, part, f"The {'bytes' if isinstance(part, bytes) else 'Path'} part at {where}"
    name = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if not (isinstance(part, Mapping) and isinstance(name, str) and name in _TYPES):
        raise InvalidRequestError(
            f"{where} is a part of type {name!r:.60}. Use one of: text, {', '.join(_TYPES)}; "
            "or a string, bytes or a Path."
        )
    kind, key = _TYPES[name]
    source = part.get(key)
    field = "data" if name == "input_audio" else "url"
    if isinstance(source, Mapping):
        source = source.get(field)
    if not isinstance(source, str | bytes | Path) or not source:
        raise InvalidRequestError(
            f"The {name} part at {where} has no {field}. "
            f"Write it as {{'type': {name!r}, {key!r}: {{{field!r}: ...}}}}."
        )
    if field == "data" and isinstance(source, str) and not is_inline(source):
        source = f"data:;base64,{source}"
    return kind, source, f"The {name} part at {where}"


def _inline(kind: str, data: bytes) -> dict[str, Any]:
    return _linked(kind, f"data:{media_type(data)};base64,{base64.b64encode(data).decode()}")


def _linked(kind: str, url: str) -> dict[str, Any]:
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
