"""Measure how a model's keys rotate with position, so that they can be moved without a prefill.

A token that is alone attends only to itself, so in every layer its keys at two positions differ by
RoPE and nothing else. That gives each pair's frequency, whatever scaling shaped it, and exposes a
model that encodes position in another way.
"""

import logging
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llamakv.core.errors import ModelError
from llamakv.native.cells import Floats, UnknownLayoutError, parse, select
from llamakv.native.context import TokenSlice
from llamakv.native.library import lib
from llamakv.native.scratch import ScratchContexts

_logger = logging.getLogger("llamakv")

_TOKENS = 6
_FARTHER = 16  # An angle's error, times this, must stay well under half a circle.
_TOLERANCE = 0.1


@dataclass(frozen=True, slots=True)
class _Pairing:
    """Which numbers of a key rotate together: neighbours, or those `half` apart in each head."""

    head: int = 0
    half: int = 0

    def pairs(self, keys: Floats) -> tuple[Floats, Floats]:
        if not self.head:
            return keys[..., 0::2], keys[..., 1::2]
        heads = keys.reshape(*keys.shape[:-1], -1, self.head)
        return heads[..., : self.half], heads[..., self.half : 2 * self.half]

    def rotate(self, keys: Floats, cosines: Floats, sines: Floats) -> None:
        if not self.head:
            keys.view(np.complex64)[...] *= (cosines + 1j * sines).astype(np.complex64)
            return
        first, second = self.pairs(keys)
        first[...], second[...] = first * cosines - second * sines, first * sines + second * cosines


class Rope:
    def __init__(self, layers: list[tuple[_Pairing, NDArray[np.float64]]]) -> None:
        self._layers = layers

    def rotate(self, layer: int, keys: Floats, distances: NDArray[np.int64]) -> None:
        """Change rows of keys, in place, to what they would be so many positions later."""
        pairing, frequencies = self._layers[layer]
        steps = distances[:1] if distances[0] == distances[-1] else distances
        cycles = np.multiply.outer(steps, frequencies / (2 * np.pi))
        angles = ((cycles - np.rint(cycles)) * (2 * np.pi)).astype(np.float32)
        pairing.rotate(keys, np.cos(angles), np.sin(angles))


def measure(scratch: ScratchContexts, limit: int) -> Rope | None:
    """None unless rotating keys is seen to give what the model computes at another position."""
    kind = scratch.rope_type
    if scratch.recurrent or kind not in (lib.LLAMA_ROPE_TYPE_NORM, lib.LLAMA_ROPE_TYPE_NEOX):
        return None
    ladder = [*(_FARTHER**n for n in range(6) if _FARTHER**n < limit - 1), limit - 1]
    positions = [0, *ladder, limit * 5 // 13]
    try:
        keys, values = _lone_tokens(scratch, positions)
    except (ValueError, RuntimeError, ModelError) as cause:
        _logger.info("Dropping will recompute the kept tokens: %s", cause)
        return None
    if not all(_close(layer[0], layer[-1]) for layer in values):
        return None
    pairings = [_Pairing()]
    if kind == lib.LLAMA_ROPE_TYPE_NEOX:
        heads = scratch.head_sizes["key"]
        rotated = [n for n in scratch.rope_sizes if n]
        pairings = [_Pairing(head, n // 2) for head in heads for n in (*rotated, head) if n <= head]
    layers = []
    for layer in keys:
        fits = (_fit(layer, positions, p) for p in pairings if not layer.shape[-1] % (p.head or 2))
        error, fit = min(fits, key=lambda found: found[0], default=(np.inf, None))
        if fit is None or not error < _TOLERANCE:
            return None
        layers.append(fit)
    return Rope(layers)


def _lone_tokens(
    scratch: ScratchContexts, positions: list[int]
) -> tuple[list[Floats], list[Floats]]:
    """For each layer, keys and values by position, token and column."""
    size = scratch.n_vocabulary
    tokens = [(n + 1) * size // (_TOKENS + 2) for n in range(_TOKENS)]
    pairs = [(position, token) for position in positions for token in tokens]
    runs = [TokenSlice([token], at, n, outputs=0) for n, (at, token) in enumerate(pairs)]
    with scratch.context(len(runs), len(runs), len(runs), "f16") as context:
        context.decode(runs)
        states = [context.states.copy_cells(r.sequence_id, r.start, r.start + 1) for r in runs]
    select(states[0], np.ones(1, bool))  # Raises if there is more to a state than cells.
    parsed = [parse(state) for state in states]
    if any(section.cells.shape[1] != 3 for section in parsed[0]):
        raise UnknownLayoutError("a cell has more than one position")

    def by_layer(name: str) -> list[Floats]:
        cells = [[rows.floats() for s in state for rows in getattr(s, name)] for state in parsed]
        layers = zip(*cells, strict=True)
        return [np.concatenate(layer).reshape(len(positions), _TOKENS, -1) for layer in layers]

    return by_layer("keys"), by_layer("values")


def _fit(
    keys: Floats, positions: list[int], pairing: _Pairing
) -> tuple[float, tuple[_Pairing, NDArray[np.float64]] | None]:
    """The frequencies, and their error at the last position, which they are not fitted to."""
    first, second = pairing.pairs(keys)
    numbers = first.astype(np.float64) + 1j * second
    frequencies = np.zeros(numbers.shape[2:])
    for position, there in zip(positions[1:-1], numbers[1:-1], strict=True):
        rotated = (there * numbers[0].conj()).sum(0) * np.exp(-1j * position * frequencies)
        frequencies += np.angle(rotated) / position
    moved = keys[0].copy()
    Rope([(pairing, frequencies)]).rotate(0, moved, np.array(positions[-1:]))
    return _error(moved, keys[-1]), (pairing, frequencies)


def _error(a: Floats, b: Floats) -> float:
    return float(np.linalg.norm(a - b) / max(float(np.linalg.norm(b)), 1e-12))


def _close(a: Floats, b: Floats) -> bool:
    return _error(a, b) < _TOLERANCE
