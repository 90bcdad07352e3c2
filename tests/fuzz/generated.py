"""Strategies for damaged input. `LLAMAKV_FUZZ=100` runs a hundred times the examples."""

import copy
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SCALE = int(os.environ.get("LLAMAKV_FUZZ", "1"))

_EDGES = [None, True, False, 0, 1, -1, 2**31, 2**63, -(2**64), 10**400, 0.5, 1e308, float("nan")]
_EDGES += ["", " ", "\0", "\ud800", "\u2e3b99999999;", "<|im_end|>", "a" * 3000, [], {}, [[]], [{}]]


def examples(count):
    return settings(max_examples=count * SCALE, suppress_health_check=list(HealthCheck))


def places(value):
    """Each container in a value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@st.composite
def mutated(draw, samples, extra=()):
    """A sample with a few of its values removed, repeated, or replaced by others."""
    rng = draw(st.randoms(use_true_random=True))
    value = copy.deepcopy(rng.choice(samples))
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not (found := list(places(value))):
            break
        # Without this, a long list of tokens would take nearly every change.
        found = [
            (c, key) for c, key in found if isinstance(c, dict) or key < 4 or key == len(c) - 1
        ]
        (parent, key), (donor, donors_key) = rng.choice(found), rng.choice(found)
        other = copy.deepcopy(rng.choice([donor[donors_key], *rng.sample([*_EDGES, *extra], 3)]))
        match rng.randrange(6):
            case 0:
                del parent[key]
            case 1 if isinstance(parent, list):
                parent.insert(key, copy.deepcopy(parent[key]))
            case 1:
                parent[str(donors_key)] = other
            case _:
                parent[key] = other
    return value


@st.composite
def damaged(draw, data, within=None):
    """Bytes with a few changes among the first `within`, and perhaps cut."""
    rng, data = draw(st.randoms(use_true_random=True)), bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(within or len(data), len(data)))
        new = rng.choice([rng.randbytes(1), b"\0", b"\x01", b"\x09", b"\xff" * 4, b"\xff" * 8])
        data[at : at + (len(new) if rng.random() < 0.9 else rng.randrange(9))] = new
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.15 else data)
