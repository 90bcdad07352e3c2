"""A memory and a vocabulary with no model behind them, for the logic that needs none."""

import itertools
import marshal
import math
from typing import ClassVar

import numpy as np

from llamakv.cache.pool import Pool
from llamakv.cache.tiers.ram import RamStore
from llamakv.cache.tiers.tier import Tier
from llamakv.core.feed import Feed
from llamakv.core.options import Settings
from llamakv.output.processor import OutputProcessor
from llamakv.prompt.inputs import BuiltInput
from llamakv.prompt.prompt import Prompt
from llamakv.worker.jobs import Jobs
from llamakv.worker.request.spec import RequestSpec
from llamakv.worker.request.state import Request
from llamakv.worker.scheduling.branches import Brancher
from llamakv.worker.scheduling.scheduler import Scheduler
from llamakv.worker.scheduling.stepper import Stepper
from llamakv.worker.tiering.tiers import Tiers

SIZE = 4


def next_token(tokens):
    """Depends on every earlier token, so that a wrong cell gives a wrong reply."""
    return hash(tuple(tokens)) % SIZE


def reply_to(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeContext:
    """Keeps real cells, and refuses what llama.cpp would refuse."""

    interruptible = False
    native_seconds = 0.0
    adapters = ()
    n_batch = rows = math.inf

    def __init__(self, capacity, can_roll_back=True):
        self.capacity, self.can_roll_back = capacity, can_roll_back
        self.can_undo_step = can_roll_back
        self.memory = self
        self.cells = {}
        self.steps = []
        self.outcome = None
        self._numbers = itertools.count()

    def used_cells(self):
        return len({cell for cells in self.cells.values() for cell in cells})

    def length(self, sequence_id):
        return len(self.cells.get(sequence_id, ()))

    def can_resume(self, sequence_id, position):
        return self.can_roll_back or position == self.length(sequence_id)

    def share(self, source_id, target_id, length):
        assert not self.length(target_id)
        assert self.can_resume(source_id, length)
        self.cells[target_id] = self.cells[source_id][:length]

    def truncate(self, sequence_id, length):
        assert not length or self.can_resume(sequence_id, length)
        self.cells[sequence_id] = self.cells.get(sequence_id, [])[:length]

    def limit(self, start, end):
        return min(end, start + 7)

    def save_cells(self, sequence_id, start, end):
        return marshal.dumps((start, [token for _, token in self.cells[sequence_id][start:end]]))

    def save_checkpoint(self, sequence_id):
        return marshal.dumps((None, [token for _, token in self.cells[sequence_id]]))

    def load(self, sequence_id, state, start, end):
        (first, tokens), cells = marshal.loads(state), self.cells.setdefault(sequence_id, [])
        assert first <= start == len(cells)
        assert self.used_cells() + len(tokens) <= self.capacity, "there is no room to load"
        cells += [(next(self._numbers), token) for token in tokens[start - first : end - first]]

    def load_checkpoint(self, sequence_id, state, end):
        held = [token for _, token in self.cells[sequence_id]]
        assert marshal.loads(state) == (None, held), "the checkpoint is of other tokens"

    def adapt(self, adapters):
        self.adapters = adapters

    def interrupt(self, on=True):
        pass

    def logits_after(self, tokens):
        return np.eye(SIZE, dtype=np.float32)[next_token(tokens)]

    def decode(self, runs):
        assert sum(len(run.tokens) for run in runs) <= self.n_batch
        assert sum(run.outputs for run in runs) <= self.rows
        assert all(run.tokens and run.request.adapters == self.adapters for run in runs)
        outcome, self.outcome = self.outcome, None
        rows = []
        for run in runs:
            cells = self.cells.setdefault(run.sequence_id, [])
            assert run.start == len(cells)
            for n, token in enumerate(run.tokens):
                cells.append((next(self._numbers), token))
                if n >= len(run.tokens) - run.outputs:
                    rows.append(self.logits_after([t for _, t in cells]))
        assert self.used_cells() <= self.capacity, "the pool is overfull"
        if isinstance(outcome, Exception):
            raise outcome
        if outcome == "interrupted":
            return None
        self.steps.append(step := {})
        for run in runs:
            step[run.request] = step.get(run.request, 0) + len(run.tokens)
        return np.array(rows)


class FakeVocabulary:
    size = SIZE
    control = end_of_generation = suppressed = frozenset()
    specials: ClassVar = {}

    def piece(self, token):
        return b"abcd"[token : token + 1]


def new_request(kind, settings):
    """A request that is still to be prepared, and whose outcome is delivered on the spot."""
    spec = RequestSpec(kind=kind, prompt=BuiltInput(Prompt([])), settings=settings)
    return Request(spec, Feed(), lambda deliver: deliver())


class Rig:
    """The real pool, scheduler and stepper on a fake context, stepped by hand."""

    def __init__(
        self, cells=4096, sequences=8, parallel=4, n_batch=64, can_roll_back=True, ram=0, rows=None
    ):
        self.context = FakeContext(cells, can_roll_back)
        self.context.n_batch, self.context.rows = n_batch, rows or n_batch
        self.pool = Pool(self.context, cells, sequences)
        tier = Tier(RamStore(ram), bytes(32), checkpoints=not can_roll_back, sealed=False)
        self.tiers = Tiers(self.pool, self.context, tier if ram else None, [], lambda: None)
        jobs = Jobs(lambda: None)
        self.scheduler = Scheduler(self.pool, self.tiers, jobs, parallel, n_batch)
        self.faults = lambda: tier.faults
        self.scheduler.budget.learn = lambda *_: None
        brancher = Brancher(self.scheduler, jobs, n_batch, self.context.rows)
        self.stepper = Stepper(self.context, self.scheduler, brancher, None)

    def add(self, prompt, max_tokens=1, **options):
        kind = "prefill" if max_tokens == 0 else "generate"
        request = new_request(kind, Settings(max_tokens=max_tokens, temperature=0, **options))
        room = self.pool.capacity - len(prompt)
        output = OutputProcessor(
            request.settings, FakeVocabulary(), request.feed, room=room, strip=False
        )
        request.prepare(
            Prompt(list(prompt), checkpoints=None if self.context.can_roll_back else ()), output
        )
        self.scheduler.waiting.append(request)
        return request

    def step(self):
        busy = self.stepper.step() | self.tiers.save() | bool(self.scheduler.running)
        assert not self.faults()
        self.pool.check()
        assert self.pool.used_cells == self.context.used_cells()
        return busy

    def drain(self):
        for _ in range(10_000):
            if not self.step():
                return
        raise AssertionError("The scheduler never finished.")

    def run(self, prompt, max_tokens=1, **options):
        request = self.add(prompt, max_tokens, **options)
        self.drain()
        return result_of(request)


def result_of(request):
    return request.feed.outcome.result(timeout=0)
