"""Seeded attention and matmul problems, with their answers in float64."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize, quantize
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import CODEBOOK_TYPES, Driver, Op, Tensor

_SCALE_BYTES = {
    Type.F16: slice(None),
    Type.BF16: slice(None),
    Type.Q4_0: slice(2),
    Type.Q5_0: slice(2),
    Type.Q4_1: slice(4),
    Type.Q5_1: slice(4),
    Type.Q8_0: slice(2),
    Type.IQ4_NL: slice(2),
    Type.MXFP4: slice(1),
    Type.Q2_K: slice(-4, None),
    Type.Q3_K: slice(-2, None),
    Type.Q4_K: slice(4),
    Type.Q5_K: slice(4),
    Type.Q6_K: slice(-2, None),
    Type.IQ4_XS: slice(2),
    **dict.fromkeys(CODEBOOK_TYPES, slice(2)),
}
WEIGHT_TYPES = list(_SCALE_BYTES)
FLOAT_TYPES = [Type.F16, Type.BF16]
ROTATED_TYPES = [Type.Q4_0, Type.Q5_0, Type.MXFP4, Type.IQ4_NL]
BYTE_TYPES = [Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.IQ4_XS]
"""Those that may be rounded to bytes as they are."""
BFLOAT_ERROR = 2.0**-8
"""The most that rounding to bfloat16 changes a number, relative to it."""


@dataclass
class Attention:
    visible: np.ndarray
    """[slice, token, column]"""
    lists: np.ndarray | None = None
    """[slice, column]: each column's cell. Without it, each slice has a cache of its own."""
    kv_heads: int = 2
    group: int = 3
    key_size: int = 64
    value_size: int = 64
    key_type: Type = Type.F16
    value_type: Type = Type.F16
    soft_cap: float = 0.0
    has_sinks: bool = False
    sharpness: float = 2.0
    """The standard deviation of a score."""
    seed: int = 0

    def __post_init__(self) -> None:
        rng = np.random.default_rng(self.seed)
        slices, tokens, columns = self.visible.shape
        streams, cells = (slices, columns) if self.lists is None else (1, self.lists.max() + 3)
        heads = self.kv_heads * self.group
        self.scale = float(np.float32(self.sharpness / self.key_size**0.5))
        self.queries = rng.standard_normal((slices, tokens, heads, self.key_size), "f4")
        self.keys = rng.standard_normal((streams, cells, self.kv_heads, self.key_size), "f4")
        self.values = rng.standard_normal((streams, cells, self.kv_heads, self.value_size), "f4")
        self.sinks = 3 * rng.standard_normal(heads, "f4") if self.has_sinks else None

    def mask(self) -> np.ndarray:
        return np.where(self.visible, 0, -np.inf).astype("f2")

    def sources(self, driver: Driver, *, cache_buffer: str = "CPU") -> list[Tensor | None]:
        def cache(kind: Type, data: np.ndarray) -> Tensor:
            stored = quantize(data, kind)
            return driver.tensor(kind, data.shape, stored, swap_rows=True, buffer=cache_buffer)

        def plain(kind: Type, data: np.ndarray | None) -> Tensor | None:
            return None if data is None else driver.tensor(kind, data.shape, data)

        return [
            driver.tensor(Type.F32, self.queries.shape, self.queries, swap_rows=True),
            cache(self.key_type, self.keys),
            cache(self.value_type, self.values),
            plain(Type.F16, self.mask()[:, None]),
            plain(Type.F32, self.sinks),
            plain(Type.I32, None if self.lists is None else self.lists.astype("i4")),
        ]

    def node(
        self,
        driver: Driver,
        sources: list[Tensor | None] | None = None,
        *,
        max_bias: float = 0.0,
        **options: Any,
    ) -> Tensor:
        return driver.tensor(
            Type.F32,
            (*self.queries.shape[:3], self.value_size),
            op=Op.FLASH_ATTN_EXT,
            sources=sources or self.sources(driver),
            params=(self.scale, max_bias, self.soft_cap),
            **options,
        )

    def answer(self) -> np.ndarray:
        def stored(data: np.ndarray, kind: Type) -> np.ndarray:
            return dequantize(quantize(data, kind), kind).astype("f8").repeat(self.group, axis=2)

        keys, values = stored(self.keys, self.key_type), stored(self.values, self.value_type)
        answers = []
        for i, (queries, visible) in enumerate(zip(self.queries, self.visible, strict=True)):
            if self.lists is None:
                k, v = keys[i], values[i]
            else:
                k, v = keys[0, self.lists[i]], values[0, self.lists[i]]
                visible = visible & (self.lists[i] >= 0)
            scores = np.einsum("thd,chd->thc", queries.astype("f8"), k) * self.scale
            if self.soft_cap:
                scores = self.soft_cap * np.tanh(scores / self.soft_cap)
            scores = np.where(visible[:, None], scores, -np.inf)
            sinks = -np.inf if self.sinks is None else self.sinks[:, None].astype("f8")
            top = np.maximum(scores.max(-1, keepdims=True, initial=-1e30), sinks)
            weights = np.exp(scores - top)
            total = weights.sum(-1, keepdims=True) + np.exp(sinks - top)
            answers.append(np.einsum("thc,chd->thd", weights / np.maximum(total, 1e-300), v))
        return np.stack(answers)

    def check(self, driver: Driver, node: Tensor) -> None:
        """Values are standard normal, and a half holds one of those to 2e-4, or 2e-3 at worst.

        Tiles round them to bfloat16, which has three bits fewer.
        """
        error = driver.read(node) - self.answer()
        rows = self.visible[..., 0].size * self.group
        coarser = 8 if driver.has_tiles and rows >= driver.tile_rows else 1
        assert np.sqrt(np.mean(error**2)) < 3e-4 * coarser
        assert np.abs(error).max() < 4e-3 * coarser


def causal(tokens: int, cached: int, window: int | None = None) -> np.ndarray:
    behind = np.arange(cached, cached + tokens)[:, None] - np.arange(cached + tokens)
    return ((behind >= 0) & (behind < (window or np.inf)))[None]


def forks(prefix: int, tails: list[int], seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The mask and cell lists of one token for each tail, with cells scattered over the cache."""
    cells = np.random.default_rng(seed).permutation(prefix + sum(tails))
    lists = np.full((len(tails), prefix + max(tails) + 5), -1)
    for row, own in zip(lists, np.split(cells[prefix:], np.cumsum(tails)[:-1]), strict=True):
        row[: prefix + len(own)] = np.sort([*cells[:prefix], *own])
    return (lists >= 0)[:, None], lists


def mixed(sequences: list[tuple[int, int]], seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The same for (tokens, cached) sequences of unequal length, which share one cell list."""
    masks = [causal(*sequence)[0] for sequence in sequences]
    visible = np.zeros(np.sum([mask.shape for mask in masks], axis=0), bool)
    token = column = 0
    for mask in masks:
        visible[token : token + mask.shape[0], column : column + mask.shape[1]] = mask
        token, column = token + mask.shape[0], column + mask.shape[1]
    return visible[None, :, np.random.default_rng(seed).permutation(column)], np.arange(column)[
        None
    ]


@dataclass
class Weights:
    """Random bits under random scales, so that every field of a block takes every value."""

    kind: Type
    rows: int
    columns: int
    seed: int = 0
    byte: int | None = None
    """Every byte but the scales', instead of random ones."""

    def __post_init__(self) -> None:
        rng = np.random.default_rng(self.seed)
        if self.kind == Type.F32:
            self.stored = rng.normal(0, 0.01, (self.rows, self.columns)).astype("f4")
            self.exact = self.stored.astype("f8")
            return
        values, size = GGML_QUANT_SIZES[self.kind]
        blocks = rng.integers(0, 256, (self.rows, self.columns // values, size), np.uint8)
        if self.byte is not None:
            blocks[:] = self.byte
        scales = blocks[..., _SCALE_BYTES.get(self.kind, slice(2))]
        noise = rng.normal(0, 0.01, scales[..., ::2].shape).astype("f4")
        if self.kind == Type.MXFP4:
            scales[:] = rng.integers(115, 130, scales.shape)
        elif self.kind == Type.IQ1_M:  # Its scale is the top nibbles of its last four words.
            words, nibbles = blocks[..., -8:].view("u2"), np.arange(0, 16, 4, "u2")
            words[:] = words & 0xFFF | noise.astype("f2").view("u2") >> nibbles << 12
        else:
            halves = quantize(noise.ravel(), Type.BF16 if self.kind == Type.BF16 else Type.F16)
            scales[:] = halves.view("u1").reshape(scales.shape)
        self.stored = blocks.reshape(self.rows, -1)
        self.exact = dequantize(self.stored, self.kind).astype("f8")

    def tensor(self, driver: Driver, **options: Any) -> Tensor:
        options = {"constant": True} | options
        return driver.tensor(self.kind, (self.rows, self.columns), self.stored, **options)

    def check(self, driver: Driver, inputs: np.ndarray, result: np.ndarray) -> None:
        check_product(driver, self.kind, self.exact, inputs, result)


def block_of(kind: Type) -> int:
    return max(GGML_QUANT_SIZES[kind][0], 32)


def rounds_weights(driver: Driver, kind: Type, tokens: int) -> bool:
    """Whether so wide a step rounds them: `BYTE_TYPES` to bytes, and others to bfloat16."""
    if driver.has_tiles and kind != Type.F32:
        return tokens >= (12 if kind in (*BYTE_TYPES, *FLOAT_TYPES) else 24)
    return driver.has_vnni and kind in BYTE_TYPES and tokens >= 64


def rounds_to_shorts(driver, kind):
    """Whether each 64 such weights are packed as 16-bit integers, and their inputs likewise."""
    return driver.has_shorts and kind in FLOAT_TYPES


def rounded_variance(weights, inputs):
    """Of each product's error, if each 64 of both are rounded at a length of 32,700."""

    def energy(rows):
        rows = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % 64)])
        return (rows.astype("f8").reshape(*rows.shape[:-1], rows.shape[-1] // 64, 64) ** 2).sum(-1)

    return 2 * energy(inputs) @ energy(weights).T / 32700**2 / 12


def rotates(driver: Driver, kind: Type, tokens: int, columns: int) -> bool:
    """Whether such a step rotates weights and inputs, and then rounds each 256 of them to bytes."""
    wide = tokens >= 128 if driver.has_tiles else driver.has_vnni and tokens >= 96
    return wide and kind in ROTATED_TYPES and columns % 256 == 0


def rotated_variance(weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Of each product's error, if both sides are rotated and then rounded to their nearest byte."""
    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 4) / 4

    def noise_and_energy(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks = hadamard @ rows.reshape(*rows.shape[:-1], rows.shape[-1] // 256, 16, 16)
        return (np.abs(blocks).max(axis=(-2, -1)) / 127) ** 2 / 12, (blocks**2).sum(axis=(-2, -1))

    weight_noise, weight_energy = noise_and_energy(weights)
    input_noise, input_energy = noise_and_energy(inputs)
    return input_noise @ weight_energy.T + input_energy @ weight_noise.T


def check_product(
    driver: Driver,
    kind: Type,
    weights: np.ndarray,
    inputs: np.ndarray,
    result: np.ndarray,
    *,
    may_rotate: bool = True,
) -> None:
    """For inputs that quantize exactly, which leaves only float32's rounding.

    Where the weights are rounded too, their errors are independent, and add up as their squares.
    """
    slack = 1e-6 * np.abs(inputs) @ np.abs(weights).T
    if rounds_to_shorts(driver, kind):
        slack += 6 * np.sqrt(rounded_variance(weights, inputs))
    if may_rotate and rotates(driver, kind, inputs[..., 0].size, inputs.shape[-1]):
        slack += 6 * np.sqrt(rotated_variance(weights, inputs))
    elif rounds_weights(driver, kind, inputs[..., 0].size):
        errors = BFLOAT_ERROR * weights
        if kind in BYTE_TYPES:
            blocks = np.abs(weights).reshape(len(weights), -1, 256)
            errors = blocks.max(axis=-1).repeat(256, axis=1) / 126
        slack += 3 * np.sqrt(inputs.astype("f8") ** 2 @ (errors**2).T)
    assert np.all(np.abs(result - inputs @ weights.T) <= slack)


def exact_inputs(*shape: int, seed: int = 0, block: int = 256) -> np.ndarray:
    """Inputs that lose nothing when each `block` of them, or each 16, is quantized to bytes.

    Each 16 have one largest value. The rest leave the room that whole-byte weights need.
    """
    rng = np.random.default_rng(seed)
    values = rng.integers(-17, 18, shape).reshape(-1, 16)
    rows, peaks = np.arange(len(values)), rng.integers(16, size=len(values))
    values[rows, peaks], values[rows, peaks ^ 1] = rng.choice([-127, 127], len(values)), 0
    values = values.reshape(-1, block)
    return (values * 2.0 ** rng.integers(-8, -3, (len(values), 1))).astype("f4").reshape(shape)


def input_steps(driver: Driver, kind: Type, inputs: np.ndarray) -> np.ndarray:
    """The step to which vectors round each input."""
    span, sizes = block_of(kind), np.abs(inputs)
    if driver.has_paired_runs and kind in (Type.Q8_0, Type.IQ4_NL, Type.IQ4_XS):
        span = 16 if span == 32 else span
        twos = np.abs(inputs.reshape(-1, 2).sum(axis=1)).repeat(2)
        eights = sizes.reshape(-1, 4, 2, 2).sum(axis=(1, 3)).repeat(8) * 127 / 251
        sizes = np.max([sizes.ravel(), twos, eights], axis=0)
    elif driver.has_paired_runs and kind.name.startswith("IQ2"):
        eights = sizes.reshape(-1, 4, 2, 2).sum(axis=(1, 3)).repeat(8) * 127 / (32767 // 43 - 4)
        sizes = np.maximum(sizes.ravel(), eights)
    return sizes.reshape(-1, span).max(axis=1).repeat(span).reshape(inputs.shape) / 127


def floats(driver: Driver, data: np.ndarray, **options: Any) -> Tensor:
    return driver.tensor(Type.F32, data.shape, data.astype("f4"), **options)


def product(driver: Driver, weights: Tensor, inputs: Tensor, **options: Any) -> Tensor:
    shape = (*inputs.shape[:-1], weights.shape[-2])
    return driver.tensor(Type.F32, shape, op=Op.MUL_MAT, sources=(weights, inputs), **options)


def multiply(driver: Driver, weights: Weights, inputs: np.ndarray, threads: int = 2) -> np.ndarray:
    node = product(driver, weights.tensor(driver), floats(driver, inputs))
    assert driver.run(node, threads=threads) == [True]
    return driver.read(node)


def unrotated_variance(driver: Driver, weights: Weights, inputs: np.ndarray) -> np.ndarray:
    """Of a product's error, if only its inputs are rounded."""
    return input_steps(driver, weights.kind, inputs) ** 2 / 12 @ (weights.exact**2).T
