"""The machine's bandwidth and multiply-add peaks."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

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
