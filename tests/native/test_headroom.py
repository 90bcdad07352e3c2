"""The pages that a turn writes are made resident while the engine is idle."""

import mmap
import sys

import pytest

from llamakv.native import headroom, mapping
from tests.engines import ENDLESS, assert_like_cold, random_tokens, until, worker_of

pytestmark = pytest.mark.usefixtures("small_pages")


def open_large(open_engine, tiny_model, kind, **options):
    """Its buffers are large enough to be handed back, and its headroom grows only when told to."""
    model = tiny_model(kind, context_length=1 << 16)
    engine = open_engine(model, n_ctx=1 << 16, n_seq_max=200, speculation=False, **options)
    session = worker_of(engine).session
    extend, session.extend_headroom = session.extend_headroom, lambda _: None
    return engine, session.loaded.context, extend


@pytest.mark.parametrize("kind", ["llama", "mamba", "qwen35"])
def test_a_turn_after_idle_time_touches_no_new_page_of_the_pool(open_engine, tiny_model, kind):
    engine, context, extend = open_large(open_engine, tiny_model, kind)
    untouched = context._reservation.untouched_bytes
    prompt = random_tokens(700)
    engine.complete(prompt, max_tokens=1).result()
    for turn in range(4):
        before = untouched()
        engine.run(lambda: extend(lambda: False))
        ready = untouched()
        prompt += random_tokens(60, turn)
        result = engine.complete(prompt, max_tokens=1, logprobs=True, **ENDLESS).result()
        assert before > ready == untouched()
    assert result.usage.cached_tokens == len(prompt) - 60
    assert untouched() > 0.8 * sum(size for _, size in context._reservation._spans)
    assert_like_cold(engine, prompt, result)


def test_an_idle_engine_does_it_unasked_and_again_after_releasing(open_engine, tiny_model):
    engine = open_engine(tiny_model(context_length=1 << 16), n_ctx=1 << 16)
    context = worker_of(engine).session.loaded.context
    tensors = context.headroom._cells
    assert len(tensors) == 4  # The keys and the values of two layers.
    for _ in range(2):
        until(lambda: all(resident_rows(tensor) >= 256 for tensor in tensors))
        assert engine.run(lambda: context.release_cells() or resident_rows(tensors[-1])) == 0


def resident_rows(tensor):
    start = tensor.start - tensor.start % mmap.PAGESIZE
    return mapping.resident_bytes(start, 1 << 20) // tensor.row_bytes


def test_it_leaves_off_for_a_request_and_goes_on_later(open_engine, tiny_model, monkeypatch):
    engine, _, extend = open_large(open_engine, tiny_model, "llama")
    engine.prefill(random_tokens(3000)).result()
    pieces = []
    monkeypatch.setattr(mapping, "populate", lambda start, size: pieces.append((start, size)))
    engine.run(lambda: extend(lambda: True))
    assert len(pieces) == 1
    engine.run(lambda: extend(lambda: False))
    assert len(set(pieces)) == len(pieces) > 4
    assert max(size for _, size in pieces) == headroom._PIECE_BYTES


def test_transposed_values_are_left_alone(open_engine, tiny_model):
    _, context, _ = open_large(open_engine, tiny_model, "llama", flash_attn=False)
    assert len(context.headroom._cells) == 2


def test_a_step_calls_no_python_for_its_tensors(open_engine, tiny_model):
    engine, _, _ = open_large(open_engine, tiny_model, "qwen35")
    called = set()
    engine.run(lambda: sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name)))
    engine.complete(random_tokens(40), max_tokens=3).result()
    engine.run(lambda: sys.setprofile(None))
    assert "decode" in called
    assert "_init_tensor" not in called
