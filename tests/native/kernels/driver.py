"""Talks to driver.cpp, which plays llama.cpp's part for one hook."""

import functools
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Type


class Op(IntEnum):
    NONE = 0
    ADD = 2
    ADD_ID = 3
    SUB = 5
    MUL = 6
    CONCAT = 21
    NORM = 23
    RMS_NORM = 24
    MUL_MAT = 28
    MUL_MAT_ID = 29
    SCALE = 31
    CPY = 33
    VIEW = 36
    GET_ROWS = 39
    SET_ROWS = 41
    ROPE = 45
    PAD = 61
    ARGSORT = 66
    FLASH_ATTN_EXT = 71
    SSM_CONV = 73
    SSM_SCAN = 74
    GATED_DELTA_NET = 83
    UNARY = 89
    GLU = 98


_OUTPUT, _COMPUTE, _ACCELERATED = 2, 16, 7
ONE_BIT_TYPES = [Type.IQ1_S, Type.IQ1_M]
"""They have a codebook too, but never a packed copy."""
CODEBOOK_TYPES = [Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S]


@functools.cache
def _dequantized(kind: Type, blocks: bytes) -> np.ndarray:
    return dequantize(np.frombuffer(blocks, "u1"), kind)


@dataclass(frozen=True)
class Tensor:
    index: int
    shape: tuple[int, ...]
    """In numpy's order, outermost first."""
    size: int


class Driver:
    def __init__(self, command: Sequence[str]) -> None:
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._tensors = 0
        self.has_tiles = command[-1].endswith(("amx", "+tiles"))
        self.has_vnni = command[-1] in ("avx512", "avxvnni")
        """And no tiles."""
        self.has_shorts = command[-1].removesuffix("+tiles") not in ("avx512bw", "neon")
        self.reads_from_file = not command[-1].startswith("neon")
        self.has_paired_runs = command[-1].removesuffix("+tiles") in ("avx2", "avx512bw")
        self.tile_rows = {"neon+tiles": 8, "avx2+tiles": 16}.get(command[-1], 32)
        """Two vectors' lanes: the fewest rows of attention that go to tiles."""
        self.allow_packing(1 << 40)

    def tensor(
        self,
        kind: Type,
        shape: Sequence[int],
        data: np.ndarray | None = None,
        *,
        op: Op = Op.NONE,
        sources: Sequence[Tensor | None] = (),
        params: Sequence[float] = (),
        name: str = "node",
        buffer: str = "CPU",
        constant: bool = False,
        accelerated: bool = False,
        computed: bool = True,
        output: bool = False,
        swap_rows: bool = False,
        transposed: bool = False,
        view: tuple[Tensor, int] | None = None,
        columns: int | None = None,
        rows: int | None = None,
        replacing: Tensor | None = None,
    ) -> Tensor:
        """`swap_rows` swaps ggml's axes 1 and 2, as llama.cpp does with heads and tokens.

        `transposed` swaps axes 0 and 1. `view` is a tensor and the byte at which this starts in it.
        `columns` keeps only so many of each row, and `rows` of each matrix.
        """
        if kind in (*CODEBOOK_TYPES, *ONE_BIT_TYPES):
            assert self.read_codebooks()
        counts = [*reversed(shape), 1, 1, 1][:4]
        block, block_bytes = GGML_QUANT_SIZES[kind]
        strides = [block_bytes, counts[0] // block * block_bytes]
        strides += [strides[1] * counts[1], strides[1] * counts[1] * counts[2]]
        size = strides[3] * counts[3]
        counts[:2] = columns or counts[0], rows or counts[1]
        if swap_rows:
            counts[1:3], strides[1:3] = counts[2:0:-1], strides[2:0:-1]
        if transposed:
            counts[:2], strides[:2] = counts[1::-1], strides[1::-1]
        usage = _ACCELERATED if accelerated else int(constant)
        words = [int(np.float32(p).view(np.int32)) if isinstance(p, float) else p for p in params]
        indices = [source.index if source else -1 for source in sources]
        tensor = Tensor(replacing.index if replacing else self._tensors, tuple(shape), size)
        self._tensors += replacing is None
        self._send(
            *("define", tensor.index, int(kind), int(op), name, buffer, usage, *counts, *strides),
            *(words + [0] * 16)[:16],
            *(indices + [-1] * 7)[:7],
            size,
            _COMPUTE * computed + _OUTPUT * output,
            *((view[0].index, view[1]) if view else (-1,)),
        )
        if data is not None:
            self.write(tensor, data)
        return tensor

    def write(self, tensor: Tensor, data: np.ndarray) -> None:
        assert data.nbytes == tensor.size
        self._send("write", tensor.index, payload=data.tobytes())

    def read(self, tensor: Tensor, dtype: str = "f4") -> np.ndarray:
        self._send("read", tensor.index)
        return np.frombuffer(self.process.stdout.read(tensor.size), dtype).reshape(tensor.shape)

    def run(self, *nodes: Tensor, threads: int = 2) -> list[bool]:
        """Run a graph, and say which nodes the hook took. It counts the work too."""
        self._send("run", threads, len(nodes), *(node.index for node in nodes))
        *taken, self.passes, self.shared_passes, self.convoys = self._numbers()
        return [bool(each) for each in taken]

    def abandon(self, *nodes: Tensor) -> None:
        """Show the hook a graph, then abort it."""
        self.run(*nodes, threads=0)

    def count_work(self, attention: Tensor) -> tuple[int, int]:
        """Return the cells that the node reads, and the pairs of token and cell that it scores."""
        self._send("count", attention.index)
        cells, pairs = self._numbers()
        return cells, pairs

    def read_codebooks(self, factor: float = 1) -> bool:
        """The gguf package stands in for ggml, with its weights times `factor`."""
        self._send("codebooks")
        while True:
            function, count = self.process.stdout.readline().decode().split()
            if function == "read":
                return count == "1"
            kind = Type[function.removeprefix("dequantize_row_").upper()]
            self._send(size := int(count) // 256 * GGML_QUANT_SIZES[kind][1])
            weights = _dequantized(kind, self.process.stdout.read(size)) * factor
            self.process.stdin.write(weights.tobytes())
            self.process.stdin.flush()

    def allow_packing(self, size: int, experts: int | None = None, expands: bool = True) -> None:
        self._send("budget", size, size if experts is None else experts, int(expands))

    def ignore_accelerators(self) -> None:
        self._send("alone")

    def pose_as(self, *, amd: bool) -> None:
        """Have the kernels take the CPU for AMD's or Intel's, for weights that they meet later."""
        self._send("maker", int(amd))
        assert self._numbers() == [amd]

    def allow_new_memory(self, allowed: bool) -> None:
        self._send("memory", int(allowed))

    def close(self) -> None:
        try:
            self.process.communicate(timeout=20)
        finally:
            self.process.kill()
        assert self.process.returncode == 0

    def _send(self, *words: object, payload: bytes = b"") -> None:
        self.process.stdin.write(" ".join(map(str, words)).encode() + b"\n" + payload)
        self.process.stdin.flush()

    def _numbers(self) -> list[int]:
        line = self.process.stdout.readline()
        assert line, f"The driver died with status {self.process.wait()}."
        return [int(word) for word in line.split()]
