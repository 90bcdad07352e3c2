"""What a finding depends on besides the model: the CPU, llama.cpp's build, and our kernels."""

import contextlib
import functools
import os
import re

from llamakv.core.progress import LoadMonitor
from llamakv.host.cpu import cpu_identity
from llamakv.host.isolation import Ending, run_isolated
from llamakv.host.notes import home
from llamakv.models.fingerprint import Fingerprint
from llamakv.native.build import libraries_in, variables_for
from llamakv.native.kernels import binding
from llamakv.native.library import bindings_version, build_folder

_REHEARSAL_VERSION = 4
"""Raise this whenever `rehearsal.py` or the stand-in would find something else."""
_SWITCH = re.compile(r"GGML_|LLAMA_\w+_DISABLE$")


def machine_identity() -> tuple[object, ...]:
    """With the environment's switches for llama.cpp, since some change its graphs."""
    switches = sorted(item for item in os.environ.items() if _SWITCH.match(item[0]))
    return *_lasting_identity(), *switches


@functools.cache
def _lasting_identity() -> tuple[object, ...]:
    files = libraries_in(build_folder())
    with contextlib.suppress(binding.Unavailable):
        files.append(binding.library_path())
    build = Fingerprint(files).digest([home()])
    preloaded = os.environ.get("LD_PRELOAD", "")
    return _REHEARSAL_VERSION, cpu_identity(), bindings_version, build, preloaded


def rehearse(function: str, arguments: object, monitor: LoadMonitor) -> Ending:
    """Run a function of `rehearsal.py` in a child that loads the same build as this process."""
    generator = f"{__package__}.rehearsal:{function}"
    return run_isolated(generator, arguments, variables_for(build_folder()), monitor.check)
