"""What must hold for a model of any architecture."""

import contextlib
import logging
import logging.handlers
import tempfile
from dataclasses import dataclass, field

import numpy as np

from llamakv import BlockingEngine
from llamakv.native.context import TokenSlice
from tests.architectures.reference import reference
from tests.engines import check_cache, drafting, forcing, held, running_ahead, worker_of
from tests.models.allocations import check_plan

TOLERANCE = 0.01
"""Of a reply's median distance from the reference's logits, as a share of their spread."""
_CONTROL_MARGIN = 4
"""Some models hardly heed their context. There, a wrong cache must be this many times further."""
_OPTIONS = {"n_threads": 1, "n_ctx": 1024, "n_batch": 64, "n_seq_max": 6, "parallel": 3}


@dataclass
class Report:
    distances: dict = field(default_factory=dict)
    """From the reference, for each check."""
    control: float = 0.0
    """The same, from a cache that holds another prompt than it claims."""
    faults: list = field(default_factory=list)

    def require(self, condition, fault):
        if not condition:
            self.faults.append(fault)


def tokens(count, seed):
    return np.random.default_rng(seed).integers(3, 128, count).tolist()


def check(path, *, trial_run=False):
    """A model with a sliding window is checked in both of the ways that it can keep one."""
    report = Report()
    with reference(path, _OPTIONS["n_ctx"]) as expected:
        if _check(path, expected, report, "", trial_run=trial_run):
            _check(path, expected, report, "window ", trial_run=trial_run, swa_full=False)
    tolerance = min(TOLERANCE, report.control / _CONTROL_MARGIN)
    for name, distance in report.distances.items():
        report.require(distance < tolerance, f"{name} is off by {distance:.5f}")
    # A batch rounds no worse than the other checks do, so this sees faults that are small.
    alone = max(d for name, d in report.distances.items() if not name.endswith("batching"))
    report.require(report.distances["batching"] < 0.003 + 3 * alone, "a batch changes the logits")
    return report


def _check(path, expected, report, label, **options):
    """Returns whether the model could keep only its window."""
    with tempfile.TemporaryDirectory() as folder:
        options |= {**_OPTIONS, "cache_dir": folder}
        with _log() as records, BlockingEngine(path, **options) as engine:
            loaded = worker_of(engine).session.loaded
            _check_plan(loaded, records, report, label)
            asker = _Asker(engine, expected, report, label)
            asker.note("guess", engine.run(lambda: _guess(loaded.context, expected)))
            history = _reuse(asker, loaded.context.memory.can_roll_back)
            _batching(asker)
            _running_ahead(asker)
            _drafts(asker)
            check_cache(engine)
        with BlockingEngine(path, **options) as engine:
            asker = _Asker(engine, expected, report, label)
            asker.ask("restart", history + tokens(5, 6), cached=len(history) - 1)
            report.require(not engine.stats().tiers["disk"].faults, f"{label}disk has faults")
            check_cache(engine)
            control = _wrong_cache(asker)
            report.control = min(report.control or control, control)
    return loaded.model.window and not loaded.model.recurrent


def _check_plan(loaded, records, report, label):
    try:
        check_plan(loaded, [record.getMessage() for record in records])
    except AssertionError:
        report.faults.append(f"{label}plan differs from what was allocated")


def _guess(context, expected):
    """A sequence has two slices in one step, as when a choice's favourite goes on."""
    path, rival, rest = tokens(4, 40), tokens(3, 41), tokens(9, 42)
    slices = [TokenSlice(path, 0, 0, 4), TokenSlice(rival, 0, 1, 3), TokenSlice(rest, 4, 0)]
    rows = context.decode(slices).copy()
    for sequence_id in (0, 1):
        context.memory.truncate(sequence_id, 0)
    whole = expected(path + rest).copy()
    distances = _distances(rows, np.concatenate([whole[:4], expected(rival), whole[-1:]]))
    return float(max(np.median(distances), distances[-1]))


def _distances(rows, expected):
    usable = np.isfinite(expected).all(axis=0)  # Some models forbid a part of their ids.
    expected, errors = expected[:, usable], rows[:, usable] - expected[:, usable]
    return errors.std(axis=1) / expected.std(axis=1)


def _reuse(asker, resumes_anywhere):
    """Returns a prompt and its reply."""
    start = tokens(90, 1)
    asker.engine.prefill(start).result()
    history = asker.ask("prefix", start + tokens(4, 2), cached=len(start))
    history = asker.ask("next turn", history + tokens(5, 3), cached=len(history) - 1)
    asker.ask("edit", start[:50] + tokens(4, 4), cached=50 * resumes_anywhere)
    return history


def _batching(asker):
    start = tokens(45, 10)
    asker.engine.prefill(start).result()
    prompts = [start + tokens(3, 11), start + tokens(9, 12), tokens(30, 13)]
    with held(asker.engine):
        replies = [asker.start(prompt, tokens(12, 14 + n)) for n, prompt in enumerate(prompts)]
    asker.note("batching", max(distance() for _, distance in replies))


def _running_ahead(asker):
    prompt, drawn = tokens(20, 15), running_ahead(asker.engine)
    reply = asker.engine.complete(prompt, max_tokens=45, temperature=2, seed=0, ignore_eos=True)
    history = prompt + list(reply.result().token_ids)
    asker.report.require(any(drawn), "it did not run ahead")
    asker.ask("running ahead", history + tokens(5, 16), cached=len(history) - 1)


def _drafts(asker):
    """The reply copies the prompt but for two tokens, so drafts are both right and wrong."""
    text = tokens(40, 20)
    reply = [*text[:15], 1, *text[16:30], 2, *text[31:]]
    before = drafting(asker.engine).stats()
    _, distance = asker.start(text, reply)
    asker.note("drafts", distance(last=10))
    after = asker.engine.stats()
    accepted = after.accepted_tokens - before.accepted_tokens
    drafted = after.drafted_tokens - before.drafted_tokens
    asker.report.require(0 < accepted < drafted, f"{accepted} of {drafted} drafts were accepted")


def _wrong_cache(asker):
    real, claimed = tokens(60, 30), tokens(60, 31)
    asker.engine.prefill(real, cache_salt="control").result()
    pool = worker_of(asker.engine).session.scheduler.pool

    def mislabel():
        (_, sequence), *_ = pool.tree("control").matches(real)
        sequence.tokens[:] = sequence.leaf.tokens[:] = claimed

    asker.engine.run(mislabel)
    _, distance = asker.start(claimed + tokens(4, 32), tokens(7, 33), cache_salt="control")
    return distance()


class _Asker:
    def __init__(self, engine, expected, report, label):
        self.engine, self.report = engine, report
        self._expected, self._label = expected, label

    def ask(self, name, prompt, cached):
        said = tokens(7, len(prompt))
        reply, distance = self.start(prompt, said)
        self.note(name, distance())
        served = reply.result().usage.cached_tokens
        self.report.require(served == cached, f"{self._label}{name} reuses {served} of {cached}")
        return prompt + said

    def start(self, prompt, said, **options):
        """A reply that says these tokens, and a function that waits for its distance."""
        rows, force = [], forcing(said)

        def record(ids, logits):
            rows.append(logits.copy())
            return force(ids, logits)

        reply = self.engine.complete(
            prompt, max_tokens=len(said), logits_processor=record, **options
        )

        def distance(last=None):
            assert reply.result().token_ids == said
            expected = self._expected(prompt + said[:-1])[-len(said) :]
            # Rounding can send one token to another expert, and the median forgives that.
            return float(np.median(_distances(np.array(rows), expected)[-(last or 0) :]))

        return reply, distance

    def note(self, name, distance):
        self.report.distances[self._label + name] = distance


@contextlib.contextmanager
def _log():
    logger, handler = logging.getLogger("llamakv.llama_cpp"), logging.handlers.BufferingHandler(1e9)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
