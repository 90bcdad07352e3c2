from pydoc_data.topics import topics

import pytest

from llamakv import BlockingEngine, InvalidRequestError
from tests.engines import REAL_MODEL, assert_like_cold, check_cache, held, worker_of


@pytest.fixture(scope="module")
def engine():
    with BlockingEngine(REAL_MODEL, defaults={"temperature": 0, "max_tokens": 24}) as engine:
        yield engine
        check_cache(engine)


@pytest.fixture
def document(engine):
    engine.reset()
    return engine.tokenize(topics["specialnames"])[:1200]


def during_step(engine, monkeypatch, number, action):
    """Do something on the worker just as a step goes to llama.cpp. Returns the steps' outcomes."""
    session, completed = worker_of(engine).session, []
    decode = session.loaded.context.decode
    monkeypatch.setattr(session.scheduler.budget, "seconds_per_token", 0.004)
    monkeypatch.setattr(session.scheduler.budget, "_step_seconds", 0.0)
    monkeypatch.setattr(session.scheduler.budget, "learn", lambda *_: None)
    monkeypatch.setattr("llamakv.worker.scheduling.stepper._clock", lambda: 0.0)

    def hooked(runs):
        if len(completed) == number:
            action()
        logits = decode(runs)
        completed.append(logits is not None)
        return logits

    monkeypatch.setattr(session.loaded.context, "decode", hooked)
    return completed


def test_a_conversation_is_answered_and_each_turn_reuses_all_before(engine):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    first = engine.chat(messages, max_tokens=400).result()  # Rounding decides how wordy it is.
    assert ("Paris" in first.text, first.finish_reason) == (True, "stop")
    messages += [*first.messages, {"role": "user", "content": "What is the capital of Italy?"}]
    second = engine.chat(messages).result()
    assert "Rome" in second.text
    assert second.usage.cached_tokens == first.usage.total_tokens - 1


def test_forks_in_one_batch_match_cold_runs(engine, document):
    prompts = [document[:200] + engine.tokenize(f" {word}") for word in ("The", "class", "is a")]
    with held(engine):
        replies = [engine.complete(prompt, logprobs=True, max_tokens=8) for prompt in prompts]
    for prompt, result in zip(prompts, [reply.result() for reply in replies], strict=True):
        # Batch sizes alone move this model's logits by up to 0.4 in llama.cpp.
        assert_like_cold(engine, prompt, result, tolerance=0.5)


def test_a_cancel_interrupts_a_prefill_step_and_the_retry_reuses_the_rest(
    engine, document, monkeypatch
):
    with held(engine):
        reply = engine.complete(document)
        steps = during_step(engine, monkeypatch, 2, reply.cancel)
    assert reply.result().finish_reason == "cancelled"
    assert steps == [True, True, False]
    done = engine.stats().used_cells
    assert engine.complete(document, max_tokens=1).result().usage.cached_tokens == done > 0


@pytest.mark.parametrize("related", [False, True])
def test_a_newcomer_interrupts_a_long_step_unless_it_needs_that_step(
    engine, document, monkeypatch, related
):
    newcomers = []

    def arrive():
        newcomers.append(engine.complete(document[:400] if related else [99] * 5, max_tokens=1))
        newcomers[0]._reply._feed.accepted.result()

    steps = during_step(engine, monkeypatch, 1, arrive)
    long = engine.complete(document, max_tokens=1).result()
    assert steps[:3] == [True, related, True]
    assert newcomers[0].result().timings.total < long.timings.total


def test_our_kernels_are_on_by_default_and_can_be_turned_off(engine, open_engine, real_model):
    stock = open_engine(real_model, kernels="llama.cpp", n_ctx=256)
    for each in (engine, stock):
        assert (
            "Paris"
            in each.complete("The capital of France is", temperature=0, max_tokens=9).result().text
        )
    assert {name.split(":")[0] for name in engine.stats().kernels} >= {"attention", "matmul"}
    assert stock.stats().kernels == ()


def test_a_choice_that_no_token_can_write_is_refused_in_plain_words(engine):
    with pytest.raises(InvalidRequestError, match="has no token for"):
        engine.chat("Hi", choices=["\x04"]).result()


def test_a_list_that_begins_on_a_new_line_is_filled(engine):
    schema = {"type": "array", "items": {"type": "string"}, "maxItems": 3}
    reply = engine.chat("Name three colours as a JSON list.", schema=schema)
    assert reply.result().parsed[0].lower() == "red"
