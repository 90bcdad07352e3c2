"""What all operations of a soak share, and the random input that they are made of."""

import asyncio
import contextlib
import random
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import httpx2
from pydantic import BaseModel

from benchmarks.valkey_server import Valkey
from llamakv import RKV, DropMiddle, DropOldTurns, Engine, KeyDiff, SlidingWindow, SnapKV
from tests.engines import worker_of

N_CTX = 768
SALTS = (None, None, "a", "b")
_WORDS = "the and to of in hello user is it on an at. or, red sea cat 42 naïve 🦙 <|im_end|>"


class Fault(AssertionError):
    """The product has broken a promise."""


def expect(condition, promise, *evidence):
    if not condition:
        raise Fault(f"{promise}: {evidence!r:.3000}")


class Verdict(BaseModel):
    ok: bool
    tone: Literal["calm", "é"]


def weather(city: Literal["Oslo", "Rome"]) -> str:
    return f"snow in {city}"


async def tide(city: Literal["Oslo", "Rome"]) -> str:
    await asyncio.sleep(0.002)
    raise LookupError(city)


@dataclass
class Scene:
    model: str | Path
    engine: Engine
    http: httpx2.AsyncClient
    folder: Path
    valkey: Valkey
    seen: Counter = field(default_factory=Counter)
    """How often each operation, and each rare outcome, has come up."""
    chats: list = field(default_factory=list)
    sets: list = field(default_factory=list)
    pictured: dict = field(default_factory=dict)
    """The messages of this round's requests with pictures, by id."""
    vectors: dict = field(default_factory=dict)
    """The first embedding of each stem."""

    def __post_init__(self):
        model = worker_of(self.engine).session.loaded.model
        self.end_token = min(model.vocabulary.end_of_generation)
        self._has_attention = not model.recurrent
        self.stems = [Dice(n).words(count) for n, count in enumerate((0, 4, 8, 12, 24, 80))]

    def prompt(self, dice):
        """Text that starts like many others, and parts from them anywhere."""
        stem = dice.choice(self.stems)
        cut = dice.randint(0, len(stem)) if dice.chance(0.3) else None
        return f"{stem[:cut]} {dice.words(dice.randint(1, 3))}"

    def scope(self, dice):
        """The options that decide whose KV a request may share."""
        scope = {"cache_salt": dice.choice(SALTS)}
        if self.engine.config.adapters and dice.chance(0.15):
            scope["adapter"] = dice.choice(("x", "y", {"x": 0.5, "y": 0.5}))
        return scope

    def policy(self, dice, *, turns=False):
        """One that suits the model. `turns` tells whether there are turns to drop."""
        kinds = [DropMiddle, SlidingWindow, *[DropOldTurns] * 2 * turns]
        if self._has_attention:
            kinds.append(dice.choice((KeyDiff, KeyDiff, SnapKV, RKV)))
        return dice.choice(kinds)()


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def words(self, count):
        return " ".join(self.choices(_WORDS.split(), k=count))

    def moment(self):
        """Seconds, spread from before a request is queued to after it has ended."""
        return self.choice((0, 0.001, 0.01, 0.05)) * self.random()

    def sampling(self):
        """Options that the engine and the server both take."""
        options = {"max_tokens": self.randint(1, 8), "seed": self.randrange(99)}
        options["temperature"] = self.choice((0, 0.8))
        rare = {"stop": ["e", " t"], "priority": self.choice((-1, 1)), "repeat_penalty": 1.2}
        return options | {name: value for name, value in rare.items() if self.chance(0.1)}

    def options(self):
        return self.sampling() | {"logprobs": self.chance(0.7)}

    def tools(self, scene):
        return {
            "tools": [self.choice((weather, tide))],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "thinking": False,  # A random model would reason until it is cut off.
            "max_steps": 2,
            "max_tokens": 80,
            "logit_bias": {scene.end_token: 8},
            "logprobs": self.chance(0.2),
        }


@contextlib.contextmanager
def borrowed(items, dice, make, most):
    """One of the items, or a new one, which no other operation gets meanwhile."""
    item = items.pop(dice.randrange(len(items))) if items and dice.chance(0.9) else make()
    try:
        yield item
    finally:
        items.append(item)
        del items[:-most]


async def perhaps_cancelled(scene, dice, work, probability=0.2):
    """Await some work, or cancel its task at a random moment. False if it was cancelled."""
    try:
        async with asyncio.timeout(dice.moment() if dice.chance(probability) else None) as limit:
            await work
    except TimeoutError:
        if not limit.expired():
            raise
        scene.seen["cancelled task"] += 1
        return False
    return True
