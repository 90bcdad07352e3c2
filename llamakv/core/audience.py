"""Reword an error for someone who is not writing Python: at a terminal, or over HTTP.

Messages are written once, for Python. They name an option as `n_ctx` or `projector=`, and put
advice that only Python can follow last, after "or in Python".
"""

import re
from typing import Literal

from llamakv.core.config import EngineConfig
from llamakv.core.options import RequestOptions

Audience = Literal["terminal", "http"]

_ONLY_IN_PYTHON = re.compile(r"(?:, (?P<last>[^,.]+))?, or in Python [^.]*")
_IN_A_CALL = re.compile(r"Engine\(\.\.\., (\w+=(?:\.\.\.|\w+\(\)))\)(?: or --[\w-]+)?")
_OPTION = re.compile(
    # What is quoted is the user's own text, and a word that touches a slash is part of a path.
    r"""(?P<quoted>(?<![\w=])(?:'[^']*'|"[^"]*"))|(?<![^\s(])(?P<name>[a-z]+(?:_[a-z]+)*)"""
    r"""(?:(?P<equals>=)(?P<value>\.\.\.|\{[^}]*\}|'\w*'|"\w*"|-?\d[\d,]*\b|\w+(?:\(\))?)?"""
    r"""(?!\w)|(?![\w/\\-]|\.\w))(?: \(--[\w-]+\))?"""
)
_SPELLINGS = {
    "cache_secret": "LLAMAKV_CACHE_SECRET",
    "projector=False": "--projector none",
    "adapters={name: path}": """--adapters '{"NAME": "FILE"}'""",
    "reply_format=ReplyFormat()": "--reply-format '{}'",
}
_PHRASES = {
    # For Python: at a terminal, and over HTTP.
    ", or use complete()": ("", ", or use /v1/completions"),
    "Call embed() or rerank(), or open": ("Name", "Use /v1/embeddings or /v1/rerank, or name"),
    "Call rerank(), or choose": ("Name", "Use /v1/rerank, or choose"),
    "pass truncate=True, or start the server with": ("pass", 'send "truncate": true, or use'),
    "Pass True, False or": ("Pass true, false or",) * 2,
    "truncate=": ("A truncation to ",) * 2,
    "embed() calls": ("embedding requests", "embedding requests"),
    "Open a new engine": ("Run the command again", "Restart the server"),
    "The engine is closed. Open a new one": ("The model was closed", "The server is shutting down"),
    ", read or cancel paused replies,": (",", ","),
    ", pass a pathlib.Path,": (",", ","),
    " logits_processor,": ("", ""),
    "the engine option ": ("", ""),
    "the engine's media": ("the media", "the server's media"),
    "its engine has": ("it was started with", "the server has"),
    "or False for none": ("or 'none'", "or 'none'"),
    "a list of folders, as in ['photos']": ("a folder", "a folder"),
    ", or with errors='replace'": ("", ""),
    "1, 1.0, '1' and True": ('1, 1.0, "1" and true', '1, 1.0, "1" and true'),
    ", or open it with engine.documents() or engine.load_conversation()": ("", ""),
    "the file that save() wrote": ("a file that llamakv saved", "a file that llamakv saved"),
    "The `llamakv.models` logger has its output at DEBUG level": ("--verbose shows its output",)
    * 2,
    "Pass overflow= again": ("It goes on without it",) * 2,
    "Pass tools= again": ("It goes on without its tools",) * 2,
    "Pass schema= again": ("It goes on without its schema",) * 2,
}


def reworded(message: str, audience: Audience) -> str:
    """`message` with flags for options, and without the advice that `audience` cannot follow.

    Over HTTP only the engine's options are flags. A request's are fields, with the same names.
    """
    message = _ONLY_IN_PYTHON.sub(_without_python, message)
    message = _IN_A_CALL.sub(r"\1", message)
    for phrase, (at_terminal, over_http) in _PHRASES.items():
        message = message.replace(phrase, at_terminal if audience == "terminal" else over_http)
    flags = set(EngineConfig.model_fields)
    if audience == "terminal":
        flags |= RequestOptions.__annotations__.keys()
    return _OPTION.sub(lambda found: _spelled(found, flags), message)


def _without_python(found: re.Match[str]) -> str:
    return f", or {found['last']}" if found["last"] else ""


def _spelled(found: re.Match[str], flags: set[str]) -> str:
    name, value = found["name"], found["value"]
    if found["quoted"] or not (found["equals"] or "_" in name):
        return found[0]
    if name not in flags:
        return name if found["equals"] and value is None else found[0]
    if special := _SPELLINGS.get(f"{name}={value}") or _SPELLINGS.get(name):
        return special
    flag = name.replace("_", "-")
    if value == "False":
        return f"--no-{flag}"
    return f"--{flag}" if value in (None, "...", "True") else f"--{flag} " + value.strip("'\"")
