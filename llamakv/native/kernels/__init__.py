"""llamakv's own CPU kernels, which take over nodes of llama.cpp's graphs. See docs/kernels.md."""

import ctypes
import itertools
import logging
import threading
from typing import Any

from llamakv.native.kernels import binding
from llamakv.native.kernels.packing import Budgets
from llamakv.native.library import lib

__all__ = ["Kernels", "usable_isas", "would_pack"]

_logger = logging.getLogger("llamakv")


def usable_isas() -> list[str]:
    """The instruction sets that may run here, newest first. Raises `binding.Unavailable`.

    It runs none of them, since no child has tried them yet.
    """
    library = binding.load()
    isas = binding.choose_isas(library)
    binding.verify_layout(library)
    return isas


def would_pack() -> bool:
    """Whether the kernels copy the weights that they can multiply, where memory allows."""
    try:
        return bool(usable_isas())
    except binding.Unavailable:
        return False


class Kernels:
    """One model's packed weights and scratch memory, for one context at a time."""

    def __init__(self, library: ctypes.CDLL, isa: str) -> None:
        self._library = library
        self._lock = threading.Lock()
        self._ran: tuple[str, ...] = ()
        self._hook: int | None = binding.create_hook(library, isa)

    @classmethod
    def create(cls, isa: str | None = None) -> "Kernels | None":
        """Return kernels for this CPU, or log why llama.cpp's must do and return None."""
        try:
            library = binding.load()
            return cls(library, isa or binding.choose_isa(library))
        except binding.Unavailable as reason:
            _logger.info("Using llama.cpp's CPU kernels: %s", reason)
            return None

    def allow_packing(self, budgets: Budgets) -> None:
        """Until then, no weights get a copy."""
        self._library.llamakv_allow_packing(
            self._open_hook(), budgets.budget, budgets.expert_budget, budgets.expands
        )

    def configure_context(self, params: lib.llama_context_params) -> None:
        """Install the hook. It is C, so a decode never waits for the GIL."""
        params.cb_eval_user_data = ctypes.c_void_p(self._open_hook())
        params.cb_eval = ctypes.cast(
            self._library.llamakv_on_node, lib.ggml_backend_sched_eval_callback
        )

    def configure_projector(self, params: Any) -> None:
        """Likewise for mtmd, which uses no BLAS backend, so that none need be left its nodes."""
        self._library.llamakv_ignore_accelerators(self._open_hook())
        self.configure_context(params)

    def packed_bytes(self) -> int:
        """The size of the copy so far. Steps make it, so a warm-up completes it."""
        with self._lock:
            return int(self._library.llamakv_packed_bytes(self._open_hook()))

    def running(self) -> tuple[str, ...]:
        """Name the kernels that have taken over a node, such as "attention:avx512"."""
        with self._lock:
            return self._running()

    def close(self) -> None:
        """Free the kernels' memory. Free the context first, since its graphs point into it."""
        with self._lock:
            self._ran = self._running()
            if self._hook is not None:
                self._library.llamakv_destroy(self._hook)
                self._hook = None

    def _running(self) -> tuple[str, ...]:
        if self._hook is None:
            return self._ran
        rows = (self._library.llamakv_running(self._hook, row) for row in itertools.count())
        labels = itertools.takewhile(lambda label: label is not None, rows)
        return tuple(dict.fromkeys(label.decode() for label in labels if label))

    def _open_hook(self) -> int:
        if self._hook is None:
            raise ValueError("These kernels are closed.")
        return self._hook
