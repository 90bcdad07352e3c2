"""The errors that llamakv raises. Each message names the cause and the fix."""

from typing import Any, Literal

from llamakv.core.results import Result

Stage = Literal["resolve", "download", "convert", "load", "warmup"]
"""The steps from a model's name to a ready engine, in order."""


class LlamaKVError(Exception):
    """The base of every error that llamakv raises."""


class ModelError(LlamaKVError):
    """A model could not be made ready, or its file has changed. `stage` says what failed."""

    def __init__(self, message: str, stage: Stage = "load") -> None:
        super().__init__(message)
        self.stage = stage


class ModelChangedError(ModelError):
    """One of a model's files changed under the engine."""

    def __init__(self, path: object) -> None:
        super().__init__(
            f"{path} changed while it was in use. Open a new engine. To replace a model safely, "
            "write the new file under another name, and then rename it."
        )
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)


class UnreadableModelError(ModelError):
    """llama.cpp refused a model's file. `reason` is what it said."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(
            f"llama.cpp could not load {path}: {reason}. Check that the file is whole, fits in "
            "memory, and has an architecture that this llama.cpp knows."
        )
        self.path = path
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.reason)


class InvalidRequestError(LlamaKVError, ValueError):
    """An option, a message or a prompt is not valid."""


class ContextOverflowError(InvalidRequestError):
    """A prompt does not fit in the context."""


class OutputError(LlamaKVError):
    """Typed output was cut off, or is not valid. `result` holds what was generated."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.result)


class BusyError(LlamaKVError):
    """The engine cannot take this request now. It may be sent again later."""


class DisplacedError(BusyError):
    """A request that was queued has lost its place to another."""


class RequestTimeoutError(LlamaKVError, TimeoutError):
    """A request did not end within its `timeout`, and was stopped. `text` is what it had said."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class StorageError(LlamaKVError):
    """A saved file or a tier could not be used, where computing again is no remedy."""


class WorkerError(LlamaKVError):
    """Generation failed. `__cause__` holds the original exception."""


class RemoteError(WorkerError):
    """A server could not be reached, refused us, or broke off. `status` is any HTTP status."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class EngineClosedError(LlamaKVError):
    """The engine is not open."""


DEEPEST = 64
"""The most levels of lists and objects in any input."""


def too_deep(what: str) -> InvalidRequestError:
    return InvalidRequestError(f"{what} is nested over {DEEPEST} levels deep. Flatten it.")
