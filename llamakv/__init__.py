"""Run GGUF language models inside your program, and compute no token twice."""

import importlib
import logging
from typing import TYPE_CHECKING

from llamakv.core.config import EngineConfig, EngineOptions
from llamakv.core.errors import (
    BusyError,
    ContextOverflowError,
    EngineClosedError,
    InvalidRequestError,
    LlamaKVError,
    ModelError,
    OutputError,
    RemoteError,
    RequestTimeoutError,
    Stage,
    StorageError,
    WorkerError,
)
from llamakv.core.events import (
    Done,
    Event,
    Partial,
    Reasoning,
    Sentence,
    Text,
    ToolCall,
    ToolCallDelta,
    ToolResult,
)
from llamakv.core.model_info import ModelInfo
from llamakv.core.options import LogitsProcessor, RequestOptions
from llamakv.core.progress import Progress
from llamakv.core.reply_format import ReplyFormat
from llamakv.core.results import CacheReport, FinishReason, Logprob, Result, Source, Timings, Usage
from llamakv.core.scores import Score, Verdict
from llamakv.core.stats import Health, RequestStats, Stats, TierStats
from llamakv.core.store import Chunk, Store
from llamakv.core.tools import Tool
from llamakv.core.view import Policy, Span, View
from llamakv.prompt.messages import Message

if TYPE_CHECKING:
    from llamakv.api.blocking import (
        BlockingConversation,
        BlockingDocuments,
        BlockingEngine,
        BlockingReply,
        BlockingRows,
    )
    from llamakv.api.chat.conversation import Conversation
    from llamakv.api.documents.document_set import Documents
    from llamakv.api.documents.reading.folder import SyncReport
    from llamakv.api.embedding import Embeddings, Ranking
    from llamakv.api.engine import Engine
    from llamakv.api.protocols import ConversationProtocol, EngineProtocol
    from llamakv.api.remote.engine import RemoteConversation, RemoteEngine
    from llamakv.api.reply import Reply
    from llamakv.api.rows import Row, Rows
    from llamakv.cache.policies import RKV, DropMiddle, DropOldTurns, KeyDiff, SlidingWindow, SnapKV
else:
    # These bring in numpy and Jinja, which `llamakv --help` should not wait for.
    _LATE = {
        name: module
        for module, names in {
            "api.blocking": "BlockingConversation BlockingDocuments BlockingEngine BlockingReply "
            "BlockingRows",
            "api.chat.conversation": "Conversation",
            "api.documents.document_set": "Documents",
            "api.documents.reading.folder": "SyncReport",
            "api.embedding": "Embeddings Ranking",
            "api.engine": "Engine",
            "api.protocols": "ConversationProtocol EngineProtocol",
            "api.remote.engine": "RemoteConversation RemoteEngine",
            "api.reply": "Reply",
            "api.rows": "Row Rows",
            "cache.policies": "DropMiddle DropOldTurns KeyDiff RKV SlidingWindow SnapKV",
        }.items()
        for name in names.split()
    }

    def __getattr__(name):
        if name not in _LATE:
            raise AttributeError(f"module 'llamakv' has no attribute {name!r}")
        return getattr(importlib.import_module(f"llamakv.{_LATE[name]}"), name)

    def __dir__():
        return sorted({*globals(), *_LATE})


__all__ = [
    "RKV",
    "BlockingConversation",
    "BlockingDocuments",
    "BlockingEngine",
    "BlockingReply",
    "BlockingRows",
    "BusyError",
    "CacheReport",
    "Chunk",
    "ContextOverflowError",
    "Conversation",
    "ConversationProtocol",
    "Documents",
    "Done",
    "DropMiddle",
    "DropOldTurns",
    "Embeddings",
    "Engine",
    "EngineClosedError",
    "EngineConfig",
    "EngineOptions",
    "EngineProtocol",
    "Event",
    "FinishReason",
    "Health",
    "InvalidRequestError",
    "KeyDiff",
    "LlamaKVError",
    "LogitsProcessor",
    "Logprob",
    "Message",
    "ModelError",
    "ModelInfo",
    "OutputError",
    "Partial",
    "Policy",
    "Progress",
    "Ranking",
    "Reasoning",
    "RemoteConversation",
    "RemoteEngine",
    "RemoteError",
    "Reply",
    "ReplyFormat",
    "RequestOptions",
    "RequestStats",
    "RequestTimeoutError",
    "Result",
    "Row",
    "Rows",
    "Score",
    "Sentence",
    "SlidingWindow",
    "SnapKV",
    "Source",
    "Span",
    "Stage",
    "Stats",
    "StorageError",
    "Store",
    "SyncReport",
    "Text",
    "TierStats",
    "Timings",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "ToolResult",
    "Usage",
    "Verdict",
    "View",
    "WorkerError",
]

# Without a handler, Python prints warnings to stderr.
logging.getLogger("llamakv").addHandler(logging.NullHandler())
