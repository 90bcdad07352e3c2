"""How far the CPU kernels are from this machine's memory bandwidth and multiply-add peak.

Usage: python -m benchmarks.roofline MODEL.gguf [--threads N]. It needs a C++ compiler, and a dense
transformer. LLAMAKV_ISA picks the instruction set, for the ceilings as for the kernels.
"""

import argparse
import contextlib
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

import gguf
import psutil

from llamakv.native.kernels import Kernels, binding
from llamakv.native.library import lib

_SOURCE = Path(binding.__file__).with_name("src")
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_FLAGS = {
    "avx512": [*_AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni"))],
    "avx2": _AVX2,
    "neon": ["-march=armv8.2-a+dotprod"],
}
_PROMPT, _STEP, _GENERATED, _ROUNDS = 3072, 512, 32, 3


@dataclass(frozen=True, slots=True)
class Ceilings:
    """Per second. Weights are multiplied as bytes, and attention as 16-bit integers."""

    bytes_read: float
    byte_products: float
    word_products: float


@dataclass(frozen=True, slots=True)
class Work:
    """The least that a model needs."""

    weight_bytes: int
    layer_weights: int
    cell_bytes: int
    cell_products: int
    """For one token to attend to one cell."""

    @classmethod
    def of(cls, path: Path) -> "Work":
        reader = gguf.GGUFReader(path)
        tensors = {tensor.name: tensor for tensor in reader.tensors}
        layers = [t for name, t in tensors.items() if name.startswith("blk.") and len(t.shape) == 2]
        output = tensors.get("output.weight", tensors["token_embd.weight"])

        def width(*names: str, axis: int = 1) -> int:
            return sum(int(t.shape[axis]) for t in layers if t.name.split(".")[2] in names)

        return cls(
            weight_bytes=sum(t.n_bytes for t in [*layers, output]),
            layer_weights=sum(t.n_elements for t in layers),
            cell_bytes=2 * width("attn_k", "attn_v"),
            cell_products=width("attn_q") + width("attn_output", axis=0),
        )


class Context:
    """One sequence on llama.cpp with our kernels, and nothing of the engine above it."""

    def __init__(self, path: Path, threads: int, stack: contextlib.ExitStack) -> None:
        kernels = Kernels.create()
        if kernels is None:
            raise SystemExit("llamakv's kernels do not run here.")
        stack.callback(kernels.close)
        model_params, params = lib.llama_model_default_params(), lib.llama_context_default_params()
        model_params.n_gpu_layers = 0
        kernels.configure_model(model_params, path)
        model = lib.llama_model_load_from_file(bytes(path), model_params)
        if not model:
            raise SystemExit(f"llama.cpp cannot load {path}.")
        stack.callback(lib.llama_model_free, model)
        params.n_ctx, params.n_ubatch = _PROMPT + _STEP, _STEP
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
        kernels.configure_context(params)
        pointer = lib.llama_init_from_model(model, params)
        if not pointer:
            raise SystemExit("llama.cpp cannot create a context.")
        stack.callback(lib.llama_free, pointer)
        self._pointer = pointer

    def clear(self) -> None:
        if memory := lib.llama_get_memory(self._pointer):
            lib.llama_memory_clear(memory, False)

    def step(self, count: int) -> float:
        """Append `count` tokens, and return the seconds that it took."""
        tokens = (lib.llama_token * count)(*(i * 7 % 256 for i in range(count)))
        start = time.perf_counter()
        if lib.llama_decode(self._pointer, lib.llama_batch_get_one(tokens, count)):
            raise SystemExit("llama_decode failed.")
        return time.perf_counter() - start


def measure(probe: Path, threads: int) -> Ceilings:
    printed = subprocess.run([probe, str(threads)], check=True, capture_output=True).stdout
    return Ceilings(*map(float, printed.split()))


def race(context: Context, work: Work, ceilings: Ceilings) -> Iterator[tuple[str, float, float]]:
    """Yield each workload's name, its seconds, and the fewest that the ceilings allow."""

    def prefill_floor(tokens: int) -> float:
        weights = tokens * work.layer_weights / ceilings.byte_products
        return weights + tokens * (tokens + 1) / 2 * work.cell_products / ceilings.word_products

    def generate(depth: int) -> tuple[str, float, float]:
        seconds = statistics.median(context.step(1) for _ in range(_GENERATED))
        read = work.weight_bytes + (depth + _GENERATED // 2) * work.cell_bytes
        return f"One token after {depth:,}", seconds, read / ceilings.bytes_read

    context.clear()
    yield f"Prefill of {_STEP} tokens", context.step(_STEP), prefill_floor(_STEP)
    yield generate(_STEP)
    context.clear()
    seconds = sum(context.step(_STEP) for _ in range(_PROMPT // _STEP))
    yield f"Prefill of {_PROMPT:,} tokens", seconds, prefill_floor(_PROMPT)
    yield generate(_PROMPT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False) or 1)
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        context = Context(arguments.model, arguments.threads, stack)
        context.step(_STEP)  # The first step also packs the weights.
        work, isa = Work.of(arguments.model), binding.choose_isa(binding.load())
        probe = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "roofline"
        sources = [Path(__file__).with_suffix(".cpp"), _SOURCE / "memory.cpp"]
        options = ["-std=c++17", "-O3", "-pthread", *_FLAGS[isa], f"-I{_SOURCE}"]
        subprocess.run(["c++", *options, *sources, "-o", probe], check=True)

        # A shared machine's ceilings drift, so each round measures its own.
        rounds, rows = [], []
        for _ in range(_ROUNDS):
            rounds.append(measure(probe, arguments.threads))
            rows.append(list(race(context, work, rounds[-1])))

    print(f"{isa}, {arguments.threads} threads. Ceilings in each round, in billions a second:")
    for ceilings in rounds:
        read, eight, sixteen = (rate / 1e9 for rate in astuple(ceilings))
        print(f"  {read:.1f} bytes read; {eight:.0f} 8-bit or {sixteen:.0f} 16-bit multiply-adds")
    for trials in zip(*rows, strict=True):
        names, seconds, floors = zip(*trials, strict=True)
        took, floor = min(seconds), min(floors)
        share = f"{floor / took:.0%} of the ceiling"
        print(f"{names[0]:26}{took * 1e3:9.1f} ms, floor {floor * 1e3:8.1f} ms: {share}")


if __name__ == "__main__":
    main()
