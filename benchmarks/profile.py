"""Where the time of a step goes, by graph node.

Usage: python -m benchmarks.profile MODEL [--tokens N] [--sequences N] [--depth N]. MODEL is a GGUF
file or a name from shapes.py. It needs a C++ compiler.
"""

import argparse
import collections
import contextlib
import ctypes
import os
import re
import statistics
import tempfile
from pathlib import Path

from benchmarks.bare import BareContext, compile_against_kernels, find_model
from benchmarks.shapes import SHAPES
from llamakv.host import usable_cores
from llamakv.native.kernels import binding
from llamakv.native.library import ggml_address, lib

_SHOWN = 0.005
"""The least share of a step that gets a row of its own."""


def _group(operation: str, owner: str, source: str) -> str:
    """Multiplications are told apart by their weights, without the layer."""
    weights = re.sub(r"^blk\.\d+\.|\.weight$", "", source) if "MUL_MAT" in operation else ""
    return f"{operation:16}{weights:20}{owner:10}"


def profile(model: Path, arguments: argparse.Namespace, timer: ctypes.CDLL) -> None:
    def install(params: lib.llama_context_params) -> None:
        params.cb_eval = ctypes.cast(timer.profile_on_node, lib.ggml_backend_sched_eval_callback)
        params.abort_callback = ctypes.cast(timer.profile_after_node, lib.ggml_abort_callback)
        if hook := params.cb_eval_user_data:
            binding.load().llamakv_observe(hook, timer.profile_after_ours)

    def start() -> None:
        timer.profile_start(
            binding.load().llamakv_on_node, ctypes.c_void_p(ggml_address(b"ggml_op_desc"))
        )

    timer.profile_report.restype = ctypes.c_char_p
    tokens, sequences = arguments.tokens, arguments.sequences
    totals: dict[str, list[float]] = collections.defaultdict(lambda: [0.0] * arguments.steps)
    counts: collections.Counter[str] = collections.Counter()
    steps = []
    isa = None if arguments.isa == "llama.cpp" else arguments.isa
    with contextlib.closing(
        BareContext(model, isa, arguments.threads, sequences, install)
    ) as context:
        start()
        context.step(2)  # The first step also packs the weights.
        for step in range(arguments.steps):
            if step == 0 or tokens > 64:
                start()
                context.restart(arguments.depth, sequences)
            start()
            steps.append(context.step(tokens, sequences))
            counts.clear()
            for line in timer.profile_report().decode().splitlines():
                *names, seconds = line.split("\t")
                totals[_group(*names)][step] += float(seconds)
                counts[_group(*names)] += 1

    medians = {name: statistics.median(times) for name, times in totals.items()}
    whole = sum(medians.values())
    print(f"A step takes {statistics.median(steps) * 1e3:.1f} ms, {whole * 1e3:.1f} in its nodes.")
    rest = [name for name, seconds in medians.items() if seconds < _SHOWN * whole]
    medians["The rest".ljust(46)] = sum(medians.pop(name) for name in rest)
    counts["The rest".ljust(46)] = sum(counts[name] for name in rest)
    for name, seconds in sorted(medians.items(), key=lambda item: -item[1]):
        print(f"{name}{counts[name]:5} nodes{seconds * 1e3:9.2f} ms{seconds / whole:7.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a GGUF file, or one of {', '.join(SHAPES)}")
    parser.add_argument("--tokens", type=int, default=1, help="for each sequence")
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--depth", type=int, default=0, help="tokens that are cached before")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--isa", choices=[*binding.ISAS, "llama.cpp"], default=BareContext.best())
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.sequences, arguments.steps, arguments.threads) < 1:
        parser.error("--tokens, --sequences, --steps and --threads must be at least 1.")
    os.environ["LLAMA_GRAPH_REUSE_DISABLE"] = "1"  # A reused graph has lost our nodes' names.
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "profile.so")
        compile_against_kernels([Path(__file__).with_suffix(".cpp")], library, "-shared", "-fPIC")
        profile(find_model(arguments.model), arguments, ctypes.CDLL(str(library)))


if __name__ == "__main__":
    main()
