"""Run GGUF language models inside your program, and compute no token twice."""

import logging

from llamakv.api.blocking import BlockingEngine, BlockingReply
from llamakv.api.engine import Engine
from llamakv.api.reply import Reply
from llamakv.config import EngineConfig, EngineOptions
from llamakv.errors import (
    BusyError,
    ContextOverflowError,
    EngineClosedError,
    InvalidRequestError,
    LlamaKVError,
    ModelError,
    WorkerError,
)
from llamakv.events import Done, Event, Text
from llamakv.options import RequestOptions
from llamakv.progress import Progress
from llamakv.results import CacheReport, Logprob, Result, Timings, Usage
from llamakv.stats import Health, RequestStats, Stats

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
    "Health",
    "InvalidRequestError",
    "LlamaKVError",
    "Logprob",
    "ModelError",
    "Progress",
    "Reply",
    "RequestOptions",
    "RequestStats",
    "Result",
    "Stats",
    "Text",
    "Timings",
    "Usage",
    "WorkerError",
]

# Without a handler, Python prints warnings to stderr.
logging.getLogger("llamakv").addHandler(logging.NullHandler())
