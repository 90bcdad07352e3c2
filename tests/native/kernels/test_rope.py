"""RoPE, against the real ggml's in every setting, and against float64 far into a context."""

import ctypes
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from llamakv.native.library import ggml_function
from tests.native.kernels.driver import Op
from tests.native.kernels.problems import floats

NEIGHBOURS, HALVES, SECTIONS, VISION, INTERLEAVED = 0, 2, 8, 24, 40


class Init(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


def ggml(name, *arguments):
    """Plain integers are pointers."""
    arguments = [c_void_p(a) if a is None or isinstance(a, int) else a for a in arguments]
    return ggml_function(f"ggml_{name}", c_void_p, *map(type, arguments))(*arguments)


@dataclass(frozen=True)
class Rope:
    mode: int = NEIGHBOURS
    size: int = 64
    first: int = 0
    base: float = 1e4
    scale: float = 1.0
    yarn: float = 0.0
    magnitude: float = 1.0
    unrounded: bool = False
    trained: int = 4096
    sections: tuple = (0, 0, 0, 0)
    divided: bool = False

    def reals(self):
        return self.base, self.scale, self.yarn, self.magnitude, 32.0, 1.0

    def divisors(self):
        return np.linspace(1, 8, self.size // 2, dtype="f4")

    def node(self, driver, source, positions, **options):
        params = (0, self.size, self.mode, int(self.unrounded), self.trained, *self.reals())
        sources = source, positions, floats(driver, self.divisors()) if self.divided else None
        options |= {"params": (*params, *self.sections, self.first), "sources": sources}
        return driver.tensor(Type.F32, source.shape, op=Op.ROPE, **options)

    def by_ggml(self, heads, positions):
        context = ggml("init", Init(1 << 22, None, False))

        def tensor(kind, data):
            counts = map(c_int64, [*data.shape[::-1], 1, 1][:3])
            made = ggml("new_tensor_3d", context, c_int(kind), *counts)
            ctypes.memmove(ggml("get_data", made), data.tobytes(), data.nbytes)
            return made

        divisors = tensor(Type.F32, self.divisors()) if self.divided else None
        sections = np.array(self.sections, "i4")
        node = ggml(
            *("rope_multi", context, tensor(Type.F32, heads), tensor(Type.I32, positions)),
            *(divisors, c_int(self.size), sections.ctypes.data, c_int(self.mode)),
            *(c_int(self.trained), *map(c_float, self.reals())),
        )
        ggml("rope_set_offset", node, c_int(self.first))
        ggml("rope_set_truncate", node, c_bool(not self.unrounded))
        ggml("build_forward_expand", graph := ggml("new_graph", context), node)
        backend = ggml("backend_init_by_type", c_int(0), None)
        ggml("backend_cpu_set_n_threads", backend, c_int(1))
        ggml("backend_graph_compute", backend, graph)
        result = np.frombuffer(ctypes.string_at(ggml("get_data", node), heads.nbytes), "f4")
        ggml("backend_free", backend)
        ggml("free", context)
        return result.reshape(heads.shape)


def heads_of(tokens, heads=3, size=128):
    return np.random.default_rng(0).standard_normal((tokens, heads, size), "f4")


def integers(driver, positions):
    return driver.tensor(Type.I32, positions.shape, positions)


YARN = Rope(HALVES, base=15e4, scale=1 / 32, yarn=1.0, magnitude=0.9)
SETTINGS = {
    "SmolLM2": Rope(size=128),
    "Llama 3": Rope(base=5e5, divided=True),
    "Qwen3": Rope(HALVES, 128, base=1e6),
    "stretched": Rope(HALVES, scale=0.125),
    "the end of a head": Rope(size=48, first=80),
    "its middle": Rope(HALVES, 32, first=6),
    "YaRN": YARN,
    "unrounded YaRN": replace(YARN, unrounded=True),
    "half of YaRN": replace(YARN, mode=NEIGHBOURS, yarn=0.5, trained=64, divided=True),
    "YaRN with no ramp": replace(YARN, trained=2),
    "Qwen2-VL": Rope(SECTIONS, 128, sections=(16, 24, 24, 0)),
    "sections that repeat": Rope(SECTIONS, sections=(3, 0, 5, 2)),
    "Qwen3.5": Rope(INTERLEAVED, sections=(11, 11, 10, 0)),
    "uneven turns": Rope(INTERLEAVED, sections=(9, 2, 5, 1)),
}


@pytest.mark.parametrize("rope", SETTINGS.values(), ids=SETTINGS)
def test_each_setting_matches_ggml(driver, rope):
    for tokens, threads, in_place in ((1, 2, False), (7, 5, False), (7, 3, True)):
        heads, axes = heads_of(tokens), 4 if any(rope.sections) else 1
        positions = np.random.default_rng(1).integers(-20, 200, axes * tokens, "i4")
        source = floats(driver, heads)
        view = (source, 0) if in_place else None
        node = rope.node(driver, source, integers(driver, positions), view=view)
        assert driver.run(node, threads=threads) == [True]
        result = driver.read(source if in_place else node)
        np.testing.assert_allclose(result, rope.by_ggml(heads, positions), atol=2e-4)


def test_far_positions_keep_their_precision(driver):
    heads, positions = heads_of(3, size=64), np.array([0, 131_071, 1_000_003], "i4")
    source = floats(driver, heads.swapaxes(0, 1), swap_rows=True)
    node = Rope(base=2.0**32).node(driver, source, integers(driver, positions))
    driver.run(node)
    turned = heads.view("c8") * np.exp(1j * positions[:, None, None] / 2.0 ** np.arange(32))
    np.testing.assert_allclose(driver.read(node).view("c8"), turned, atol=3e-6)


@pytest.mark.parametrize("abandoned", [False, True])
def test_each_node_has_its_own_settings_and_this_steps_positions(driver, abandoned):
    heads, positions = heads_of(4), np.arange(4, dtype="i4")
    source, places = floats(driver, heads), [integers(driver, positions + n) for n in range(2)]
    cases = [(Rope(), 0), (Rope(base=1e6), 0), (Rope(), 1), (Rope(), 0), (Rope(divided=True), 0)]
    cases += [(Rope(first=first), 0) for first in (2, 4, 6, 8)]
    nodes = [rope.node(driver, source, places[n]) for rope, n in cases]
    (driver.abandon if abandoned else driver.run)(*nodes)
    for n, place in enumerate(places):
        driver.write(place, positions + 50 + n)
    one_too_many = Rope(HALVES).node(driver, source, places[0])
    assert driver.run(*nodes, one_too_many) == [True] * len(nodes) + [False]
    for (rope, n), node in zip(cases, nodes, strict=True):
        expected = rope.by_ggml(heads, positions + 50 + n)
        np.testing.assert_allclose(driver.read(node), expected, atol=2e-4)


def test_other_ropes_are_left(driver):
    source, places = floats(driver, heads_of(4)), integers(driver, np.zeros(16, "i4"))
    left = [
        Rope(VISION, sections=(16,) * 4).node(driver, source, places),
        Rope(size=24).node(driver, source, places),
        Rope(HALVES, 48).node(driver, source, places),
        Rope().node(driver, driver.tensor(Type.F16, (4, 3, 128)), places),
        Rope().node(driver, driver.tensor(Type.F32, (2, 4, 3, 128)), places),
        Rope().node(driver, source, driver.tensor(Type.I32, (4,), op=Op.SUB)),
        Rope().node(driver, source, places, buffer="CUDA_Host"),
    ]
    assert driver.run(*left, Rope().node(driver, source, places)) == [False] * len(left) + [True]
