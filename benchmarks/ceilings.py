"""The machine's bandwidth and multiply-add peaks, and the least that a model needs of them."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import gguf

from benchmarks.bare import KERNEL_SOURCE, compile_against_kernels

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512BW = [*_AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl"))]
_AVX512 = [*_AVX512BW, "-mavx512vnni"]
ISA_FLAGS = {
    "amx": [*_AVX512, "-DWITH_TILES"],
    "avx512": _AVX512,
    "avx512bw": _AVX512BW,
    "avxvnni": [*_AVX2, "-mavxvnni"],
    "avx2": _AVX2,
    "neon": ["-march=armv8.2-a+dotprod"],
}


@dataclass(frozen=True, slots=True)
class Ceilings:
    """Per second. On tiles both rates are bfloat16's, and on vectors those of 8 and 16 bits."""

    bytes_read: float
    weight_products: float
    attention_products: float

    def __str__(self) -> str:
        return (
            f"{self.bytes_read / 1e9:.1f} GB/s; {self.weight_products / 1e9:.0f} billion "
            f"multiply-adds a second for weights, and {self.attention_products / 1e9:.0f} for "
            "attention"
        )


class Probe:
    """A program that measures the ceilings. A shared machine's drift, so run it often."""

    def __init__(self, folder: Path, isa: str, threads: int) -> None:
        self._command = [str(folder / "ceilings"), str(threads)]
        sources = [Path(__file__).with_suffix(".cpp"), KERNEL_SOURCE / "memory.cpp"]
        compile_against_kernels(sources, folder / "ceilings", "-pthread", *ISA_FLAGS[isa])

    def measure(self) -> Ceilings:
        printed = subprocess.run(self._command, check=True, capture_output=True).stdout
        return Ceilings(*map(float, printed.split()))


@dataclass(frozen=True, slots=True)
class Work:
    """The least that a model needs."""

    shared_bytes: int
    """Of the weights that every token uses."""
    expert_bytes: int
    expert_share: float
    """Of the experts, the share that one token uses."""
    token_products: float
    """For one token to pass the layers' weights."""
    cell_bytes: int
    cell_products: int
    """For one token to attend to one cell."""
    state_bytes: int
    """Of one sequence's delta nets."""

    @classmethod
    def of(cls, path: Path) -> "Work":
        reader = gguf.GGUFReader(path)
        tensors = {tensor.name: tensor for tensor in reader.tensors}
        layers = [t for name, t in tensors.items() if name.startswith("blk.") and len(t.shape) == 2]
        experts = [tensor for tensor in tensors.values() if len(tensor.shape) == 3]
        output = tensors.get("output.weight", tensors["token_embd.weight"])

        def width(*names: str, axis: int = 1) -> int:
            return sum(int(t.shape[axis]) for t in layers if t.name.split(".")[2] in names)

        def number(key: str) -> int:
            return sum(f.contents() for name, f in reader.fields.items() if name.endswith(key))

        share = number(".expert_used_count") / max(number(".expert_count"), 1)
        return cls(
            shared_bytes=sum(t.n_bytes for t in [*layers, output]),
            expert_bytes=sum(t.n_bytes for t in experts),
            expert_share=share,
            token_products=sum(t.n_elements for t in layers)
            + share * sum(t.n_elements for t in experts),
            cell_bytes=2 * width("attn_k", "attn_v"),
            cell_products=2 * width("attn_output", axis=0),
            state_bytes=4 * width("ssm_out", axis=0) * number(".ssm.state_size"),
        )

    def floor(self, ceilings: Ceilings, tokens: int, depth: int = 0, sequences: int = 1) -> float:
        """The fewest seconds for one step: to read its bytes or to multiply, whichever is longer.

        Each sequence has `tokens` new tokens on `depth` of its own. Routing is taken to be even.
        """
        total = tokens * sequences
        read = self.shared_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** total)
        read += sequences * (depth * self.cell_bytes + self.state_bytes)
        pairs = total * (depth + (tokens + 1) / 2)
        multiplying = total * self.token_products / ceilings.weight_products
        multiplying += pairs * self.cell_products / ceilings.attention_products
        return max(read / ceilings.bytes_read, multiplying)
