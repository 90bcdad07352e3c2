"""Ways to steer and inspect a real engine without relying on time."""

import contextlib
import threading
import time

import numpy as np

from llamakv.worker.commands import Call
from tests.tiny_models import PLAIN, TOKENS

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENDLESS = {"ignore_eos": True, "temperature": 0}


def worker_of(engine):
    return getattr(engine, "_inner", engine)._port._worker


def check_cache(engine):
    engine.run(worker_of(engine).session.scheduler.pool.check)


def until(condition):
    """Wait for something that another thread is certain to bring about."""
    for _ in range(30_000):
        if condition():
            return
        time.sleep(0.002)
    raise AssertionError("It never happened.")


@contextlib.contextmanager
def held(engine):
    """Keep the worker busy, so that requests made meanwhile reach it together."""
    entered, leave = threading.Event(), threading.Event()
    intake = worker_of(engine).intake
    intake.control(Call(lambda: (entered.set(), leave.wait())))
    entered.wait()
    try:
        yield
    finally:
        intake._in_order.put(leave.set)


def with_costs(speculation, per_token):
    """Replace the clock: a step costs 1, and each token of a draft or a replay `per_token` more."""
    speculation.learn_cost = lambda _: speculation.costs.learn(
        speculation._extra_tokens, 1 + per_token * speculation._extra_tokens
    )
    return speculation


def drafting(engine):
    """Make drafts cheap, so that it does not depend on the machine whether they are tried."""
    with_costs(worker_of(engine).session.speculation, 0.01)
    return engine


def running_ahead(engine):
    """Make every decode seem to wait for the GIL. Returns a list of what each native run draws."""
    session, drawn = worker_of(engine).session, []
    choice, context = session.stepper._host._run_ahead, session.loaded.context
    learn, run_ahead = choice.learn, context.run_ahead

    def recording(*arguments):
        tokens, logits = run_ahead(*arguments)
        drawn.append(tokens)
        return tokens, logits

    choice.learn, context.run_ahead = lambda *_: learn(1, 1e-3), recording
    return drawn


def forcing(tokens):
    """A logits processor that makes the model say these tokens."""
    remaining = iter(tokens)

    def force(_, logits):
        forced = np.full_like(logits, -np.inf)
        forced[next(remaining)] = 0
        return forced

    return force


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(32, 256, count).tolist()


def assert_like_cold(engine, prompt, result, tolerance=0.02):
    """Each sampled token has the logprob that a run with no cache and no batching gives it."""
    cold = engine.complete(
        prompt,
        cache=False,
        logprobs=True,
        max_tokens=len(result.token_ids),
        logits_processor=forcing(result.token_ids),
    ).result()
    assert cold.usage.cached_tokens == 0
    warm, expected = ([entry.logprob for entry in r.logprobs] for r in (result, cold))
    np.testing.assert_allclose(warm, expected, atol=tolerance)


def saying(*texts):
    """A logits processor that makes a tiny model prefer these replies, byte by byte, and then end.

    A prompt with one finished reply in it gets the second text, and so on. The last one repeats.
    """
    pieces = [bytes([n]) for n in range(256)] + [t.replace("Ġ", " ").encode() for t in TOKENS[256:]]

    def say(ids, logits):
        _, *turns = b"".join(pieces[t] for t in ids if t < len(pieces)).split(
            b"<|im_start|>assistant\n"
        )
        text = texts[min(len(turns), len(texts)) - 1].encode() + b"<|im_end|>"
        said = turns[-1] if turns else b""
        # It goes on after the longest end of the reply so far that the text holds.
        tail = next(said[n:] for n in range(len(said) + 1) if said[n:] in text)
        rest = text[text.index(tail) + len(tail) :]
        for token, piece in enumerate(pieces):
            if rest.startswith(piece) and (token < 256 or token >= len(PLAIN)):
                logits[token] += 100 * len(piece)
        return logits

    return say
