"""Tell one kind of CPU from another."""

import contextlib
import functools
import importlib
import platform
from pathlib import Path

_FIELDS = ("vendor_id", "model name", "flags", "CPU implementer", "CPU part", "Features")


def cpu_features() -> list[str]:
    """By numpy's names."""
    has = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return [name for name, present in has.items() if present]


@functools.cache
def cpu_identity() -> str:
    """Its make and its instruction sets, which a virtual machine may cut down."""
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
        if found := {line for line in lines if line.startswith(_FIELDS)}:
            return "\n".join(sorted(found))
    return " ".join([platform.machine(), platform.processor(), *cpu_features()])
