"""Run GGUF language models inside your program, and compute no token twice."""

import importlib
import logging
from typing import TYPE_CHECKING

from llamakv.config import EngineConfig, EngineOptions
from llamakv.errors import (
    BusyError,
    ContextOverflowError,
    EngineClosedError,
    InvalidRequestError,
    LlamaKVError,
    ModelError,
    Stage,
    WorkerError,
)
from llamakv.events import Done, Event, Text
from llamakv.options import LogitsProcessor, RequestOptions
from llamakv.progress import Progress
from llamakv.prompt.messages import Message
from llamakv.results import CacheReport, FinishReason, Logprob, Result, Timings, Usage
from llamakv.stats import Health, RequestStats, Stats

if TYPE_CHECKING:
    from llamakv.api.blocking import BlockingEngine, BlockingReply
    from llamakv.api.engine import Engine
    from llamakv.api.reply import Reply
else:
    # These bring in numpy and Jinja, which `llamakv --help` should not wait for.
    _LATE = {
        "BlockingEngine": "blocking",
        "BlockingReply": "blocking",
        "Engine": "engine",
        "Reply": "reply",
    }

    def __getattr__(name):
        if name not in _LATE:
            raise AttributeError(f"module 'llamakv' has no attribute {name!r}")
        return getattr(importlib.import_module(f"llamakv.api.{_LATE[name]}"), name)

    def __dir__():
        return sorted({*globals(), *_LATE})


__all__ = [
    "BlockingEngine",
    "BlockingReply",
    "BusyError",
    "CacheReport",
    "ContextOverflowError",
    "Done",
    "Engine",
    "EngineClosedError",
    "EngineConfig",
    "EngineOptions",
    "Event",
    "FinishReason",
    "Health",
    "InvalidRequestError",
    "LlamaKVError",
    "LogitsProcessor",
    "Logprob",
    "Message",
    "ModelError",
    "Progress",
    "Reply",
    "RequestOptions",
    "RequestStats",
    "Result",
    "Stage",
    "Stats",
    "Text",
    "Timings",
    "Usage",
    "WorkerError",
]

# Without a handler, Python prints warnings to stderr.
logging.getLogger("llamakv").addHandler(logging.NullHandler())
