"""Keep a mapped model file that is written to from killing the process or spoiling the cache.

llama.cpp maps the weights, so a write changes them under a running model, and reading past a new
end raises SIGBUS. With a lease we hear of a writer first, and move the mappings to a copy of our
own. Without one, we can only look before and after each step.
"""

import contextlib
import ctypes
import logging
import math
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from llamakv.core.errors import ModelChangedError, ModelError
from llamakv.native import lease
from llamakv.native.mapping import Mapping, make_private, mappings_of, release_pages, remap
from llamakv.native.tensors import Tensor

_logger = logging.getLogger("llamakv")

_POLL_SECONDS = 0.2
_STAT_BYTES = 256

# All engines share one `_File` for an inode, since they cannot tell their mappings apart.
_lock = threading.Lock()
_files: dict[tuple[int, int], "_File"] = {}


class FileGuard:
    """One model's files. Load and free the model within `remapping_held`."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files: dict[Path, _File] = {}
        """By this model's names for them. A file's own path is that of its first user."""
        try:
            for path in paths:
                self._files[path] = _File.open(path)
        except OSError as error:
            self.close()
            raise ModelError(f"Cannot read {path}: {error}. Check its permissions.") from None
        self._others: set[Mapping] = set()
        """Those that were there before this model's: another engine's, or the host program's."""
        for file in self._files.values():
            with file.condition, contextlib.suppress(OSError):
                self._others.update(mappings_of(file.descriptor))

    @contextlib.contextmanager
    def remapping_held(self) -> Iterator[None]:
        """While llama.cpp maps and unmaps, nothing may be put at those addresses."""
        with contextlib.ExitStack() as stack:
            for file in self._files.values():
                stack.enter_context(file.in_use())
            yield

    def check(self) -> None:
        """Raise ModelError if the weights are no longer those that were loaded."""
        for file in self._files.values():
            if file.has_changed():
                raise ModelChangedError(file.path)

    def check_loading(self) -> None:
        """A load gives way to a writer, who would otherwise get in after a while regardless."""
        self.check()
        for file in self._files.values():
            if file.writer_waits:
                raise ModelChangedError(file.path)

    def close_unless_mapped(self) -> None:
        """Weights that were read, or sent to a GPU, no longer depend on their file."""
        for path, file in list(self._files.items()):
            with file.condition:
                try:
                    mapped = bool(mappings_of(file.descriptor))
                except OSError:
                    mapped = True
            if not mapped:
                self._files.pop(path).close()

    def make_private(self, tensors: Sequence[Tensor]) -> None:
        """Copy these out of the mapped files. Call it right after the load."""
        for shard, file in self._files.items():
            with file.condition, contextlib.suppress(OSError):
                if file.busy:
                    continue
                for mapping in set(mappings_of(file.descriptor)) - self._others:
                    for tensor in tensors:
                        if tensor.shard == shard:
                            make_private(mapping, file.descriptor, tensor.offset, tensor.size)

    def release_pages(self) -> None:
        for file in self._files.values():
            with file.condition, contextlib.suppress(OSError):
                if not file.busy:
                    release_pages(mappings_of(file.descriptor))

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


class _File:
    """One mapped file, which all the engines that use it share.

    It is leased, so that no writer gets in before `_safe_until`; or only watched, where no lease
    can be had; or copied, and then safe for ever; or changed, which is final.
    """

    def __init__(self, path: Path, descriptor: int, key: tuple[int, int]) -> None:
        self.path, self.descriptor, self._key = path.absolute(), descriptor, key
        self.condition = threading.Condition()
        self.busy = 0
        """How many models are being loaded from it or freed."""
        self.writer_waits = False
        self._users = 0
        self._changed = False
        self._closed = threading.Event()
        self._watcher = None
        self._grace = lease.grace_seconds()
        self._safe_until = -math.inf
        """No writer gets in before then, even if this process is stopped meanwhile."""
        leased = lease.take(descriptor)
        self._status = os.fstat(descriptor)
        self._raw_status = _raw_status(descriptor)
        if leased:
            self._safe_until = time.monotonic() + self._grace
            self._watcher = threading.Thread(target=self._watch, name="llamakv-lease", daemon=True)
            self._watcher.start()

    @classmethod
    def open(cls, path: Path) -> "_File":
        descriptor = os.open(path, os.O_RDONLY)
        status = os.fstat(descriptor)
        key = status.st_dev, status.st_ino
        while True:
            with _lock:
                file = _files.get(key)
                if file is None or not file.writer_waits:
                    if file is None or file.has_changed():
                        file = _files[key] = cls(path, descriptor, key)
                    else:
                        os.close(descriptor)
                    file._users += 1
                    return file
            file._wait_for_watcher()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self.condition:
            self.busy += 1
        try:
            yield
        finally:
            with self.condition:
                self.busy -= 1
                self.condition.notify_all()

    def has_changed(self) -> bool:
        if not self._changed and time.monotonic() > self._safe_until:
            raw = _raw_status(self.descriptor)
            if raw is None or raw != self._raw_status:
                if self._was_written():  # Never cleared: the watcher may just have set it.
                    self._changed = True
                self._raw_status = raw
        return self._changed

    def close(self) -> None:
        with _lock:
            self._users -= 1
            if self._users:
                return
            self._forget()
        self._closed.set()
        self._wait_for_watcher()
        lease.give_up(self.descriptor)  # Closing is not enough while a fork holds it too.
        os.close(self.descriptor)

    def _was_written(self) -> bool:
        """Tools can set the mtime back. The ctime moves too, but also when no byte changes."""
        old, new = self._status, os.fstat(self.descriptor)
        self._status = new
        if (old.st_size, old.st_mtime_ns) != (new.st_size, new.st_mtime_ns):
            return True
        if old.st_ctime_ns == new.st_ctime_ns or _attributes(old) != _attributes(new):
            return False
        try:
            return os.path.samestat(self.path.stat(), new)  # Otherwise it was renamed.
        except OSError:
            return False

    def _watch(self) -> None:
        while True:
            now = time.monotonic()
            if lease.is_wanted(self.descriptor):
                break
            self._safe_until = now + self._grace
            if self._closed.wait(_POLL_SECONDS):
                return
        self.writer_waits = True
        leased = self.descriptor
        try:
            with self.condition:
                self.condition.wait_for(lambda: not self.busy)
                self._move_mappings()
        except OSError:
            self._changed = True
        finally:
            with _lock:
                self._forget()
            lease.give_up(leased)
            if self.descriptor != leased:
                os.close(leased)

    def _move_mappings(self) -> None:
        """To a copy, or else to zeros, which a step that is under way can at least read."""
        if not (mappings := mappings_of(self.descriptor)):
            self._changed = True
            return
        folders = [self.path.resolve().parent, *_temporary()]
        copy = lease.copy_before(self._safe_until, self.descriptor, folders)
        self._changed = copy is None
        remap(mappings, copy)
        if copy is not None:
            self._safe_until = math.inf
            self.descriptor = copy
            _logger.warning(
                "%s is being written to, so the engine carries on from a copy of the old weights. "
                "Open a new engine to use the new ones.",
                self.path,
            )

    def _wait_for_watcher(self) -> None:
        if self._watcher is not None:
            self._watcher.join()

    def _forget(self) -> None:
        if _files.get(self._key) is self:
            del _files[self._key]


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def _temporary() -> list[Path]:
    try:
        return [Path(tempfile.gettempdir())]
    except OSError:
        return []


_fstat = None
if sys.platform != "win32":
    _fstat = getattr(ctypes.PyDLL(None), "fstat", None)


def _raw_status(descriptor: int) -> bytes | None:
    """`os.fstat` gives the GIL up, and beside a busy thread, taking it back costs 5 ms a step."""
    status = ctypes.create_string_buffer(_STAT_BYTES)
    return status.raw if _fstat is not None and _fstat(descriptor, status) == 0 else None


def _disown_all() -> None:
    """A fork has no watchers, and would keep the leases alive if its parent died."""
    global _lock
    _lock = threading.Lock()
    while _files:
        os.close(_files.popitem()[1].descriptor)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
