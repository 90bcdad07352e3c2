"""Try a file in a child process, the first time that its header is seen.

llama.cpp aborts on many headers that contradict themselves: while it loads, builds a graph or
tokenizes. No list of checks keeps up with its architectures, so a child takes the risk.
"""

import contextlib
import hashlib
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.core.progress import LoadMonitor
from llamakv.host import usable_cores
from llamakv.models import store
from llamakv.models.check import read_whole
from llamakv.models.child import POLL_SECONDS, start_module
from llamakv.models.shape import Shape, read_shape
from llamakv.native.context import Context, Sizes
from llamakv.native.embedding import EmbeddingContext
from llamakv.native.library import bindings_version, build_folder
from llamakv.native.media import Projector
from llamakv.native.model import Model

_logger = logging.getLogger("llamakv.models")

_BEGUN = "llamakv: the trial has begun"
_REFUSED = 64
# SIGKILL and SIGTERM come from outside, such as when memory runs out.
_NO_VERDICT = (_REFUSED, -9, -15)
# Every byte that UTF-8 can hold: a tokenizer that lacks one's token throws.
_PROBE = "Two  words, 12 3\n\n\t" + "".join(
    map(chr, [*range(0x100), *range(0x100, 0x800, 64), 0x800, *range(0x1000, 0x110000, 0x1000)])
)


def try_out(model: Path, shape: Shape, monitor: LoadMonitor, projector: Path | None = None) -> None:
    """Raise ModelError if llama.cpp dies on the model, or on its projector if one is given."""
    own = b"" if projector is None else read_whole(projector).digest
    key = hashlib.sha256(ascii([bindings_version, build_folder(), shape.digest, own]).encode())
    note = store.home() / "tried" / key.hexdigest()[:32]
    if os.path.exists(note) or getattr(sys, "frozen", False):  # noqa: PTH110
        return
    try:
        child = start_module(__name__, *map(str, filter(None, [model, projector])))
    except OSError as error:
        _logger.info("%s is not tried in another process: %s", model, error)
        return
    begun, last_words = _wait(child, monitor).partition(_BEGUN)[1:]
    if begun and child.returncode == 0:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
    elif begun and child.returncode not in _NO_VERDICT:
        said = " ".join(re.sub(r"\S*[/\\](?=\S+:\d+)", "", last_words).split())[:300]
        raise ModelError(
            f"{projector or model} crashes llama.cpp ({said or f'status {child.returncode}'}). "
            "Download it again, or use another build of it."
        )


def _wait(child: "subprocess.Popen[bytes]", monitor: LoadMonitor) -> str:
    with child:
        try:
            while True:
                monitor.check()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return child.communicate(timeout=POLL_SECONDS)[0].decode(errors="replace")
        finally:
            child.kill()


def _run(path: Path, projector: Path | None = None) -> None:
    """On the CPU and on mapped weights, so that it takes little memory of its own."""
    config, generates = EngineConfig(kernels="llama.cpp"), read_shape(path).generates
    model = Model(path, config, 0, LoadMonitor(""), generates=generates, repacks=False)
    if projector is not None:
        Projector(projector, model, 1)
        return
    model.vocabulary.encode(_PROBE, leading_space=True)
    for token in range(model.vocabulary.size):
        model.vocabulary.piece(token)
    sizes = Sizes(n_ctx=16, n_batch=16, n_outputs=16, n_seq_max=1, n_threads=usable_cores())
    (Context if generates else EmbeddingContext)(model, config, sizes).warm_up()


if __name__ == "__main__":
    os.environ["GGML_NO_BACKTRACE"] = "1"  # Or ggml would start a debugger.
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print(_BEGUN, flush=True)
    try:
        _run(*map(Path, sys.argv[1:]))
    except Exception:  # The real load will meet it too, and say more.
        os._exit(_REFUSED)
    os._exit(0)
