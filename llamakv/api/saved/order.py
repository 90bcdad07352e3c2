"""Keep overlapping saves from leaving the older contents in a file."""

import itertools
import os
import threading
from pathlib import Path
from weakref import WeakSet

_lock = threading.Lock()
_renaming = threading.Lock()
_numbers = itertools.count()
_unfinished: WeakSet["SaveOrder"] = WeakSet()


class SaveOrder:
    """A save's place among all in this process. It is made when the contents are taken."""

    def __init__(self) -> None:
        self._outdated: set[str] = set()
        """The files that later saves have written."""
        with _lock:
            self._number = next(_numbers)
            _unfinished.add(self)

    def replace(self, draft: Path, path: Path) -> None:
        """Rename the draft, unless a later save has finished first."""
        name = os.path.normcase(path.parent.resolve() / path.name)
        with _renaming:  # Not `_lock`, which an event loop takes.
            if name in self._outdated:
                return
            draft.replace(path)
            with _lock:
                for other in _unfinished:
                    if other._number < self._number:
                        other._outdated.add(name)
