"""What dropping half of a 4,000-token conversation costs, and what it loses, for each policy."""

import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.sdist import ROOT
from benchmarks.texts import words
from llamakv import BlockingConversation, BlockingEngine, Policy, View
from llamakv.cache.policies import BUILT_IN

_THINGS = ("garage", "safe", "library", "bicycle", "cellar", "locker", "gate", "suitcase")
_TOKENS, _TURN_WORDS, _FOLLOWING = 4000, 140, 96
_COLUMNS = ("Edit, ms", "Decode, tokens/s", "Perplexity", "Facts recalled, %")
PLOT = ROOT / "docs" / "dropping.svg"


def _at_random(view: View) -> list[int]:
    """With the sinks and the latest tokens that the scored policies keep too."""
    count = len(view.tokens)
    middle = random.Random(0).sample(range(4, count - 32), count // 2 - 36)
    return [*range(4), *middle, *range(count - 32, count)]


def run(model: Path, threads: int, rounds: int) -> None:
    policies: dict[str, Policy | None] = {"No dropping": None, "Random": _at_random}
    policies |= {name: policy() for name, policy in BUILT_IN.items()}
    samples: dict[str, list[list[float]]] = {name: [] for name in policies}
    with BlockingEngine(model, n_threads=threads, n_ctx=8192, speculation=False) as engine:
        for seed in range(rounds):
            chat, codes, following = _conversation(engine, seed)
            chat.fork().compact(_at_random)  # Computes it, and has the model's RoPE measured.
            for name, policy in policies.items():
                chat.fork().send("Hi", max_tokens=1).result()
                samples[name].append(_measure(chat.fork(), policy, codes, following))
    table = {
        name: [statistics.median(row[n] for row in rows) for n in (0, 1)]
        + [float(np.exp(np.mean([row[2] for row in rows]))), np.mean([row[3] for row in rows])]
        for name, rows in samples.items()
    }
    print(f"### Dropping half of {_TOKENS:,} tokens\n")
    print(f"| Policy | {' | '.join(_COLUMNS)} |\n|---|---|---|---|---|")
    for name, (edit, speed, perplexity, recall) in table.items():
        print(f"| {name} | {edit:,.0f} | {speed:.0f} | {perplexity:.1f} | {recall:.0f} |")
    print()
    _plot(table)


def _conversation(
    engine: BlockingEngine, seed: int
) -> tuple[BlockingConversation, dict[str, int], list[int]]:
    """A manual, read out turn by turn, with a fact planted in every second turn or so."""
    text, rng, messages = words()[9000 * seed + 500 :], random.Random(seed), list[dict[str, str]]()
    while engine.conversation(messages).token_count < _TOKENS - 200:
        passage, text = " ".join(text[:_TURN_WORDS]), text[_TURN_WORDS:]
        messages += [
            {"role": "user", "content": "Go on."},
            {"role": "assistant", "content": passage},
        ]
    firsts, turns = rng.sample(range(1, 10), len(_THINGS)), len(messages) // 2
    codes = {
        t: 1000 * first + rng.randrange(1000) for t, first in zip(_THINGS, firsts, strict=True)
    }
    for n, (thing, code) in enumerate(codes.items()):
        fact = f"Remember this: the code of the {thing} is {code}. Go on."
        messages[(2 * n + 1) * turns // (2 * len(codes)) * 2]["content"] = fact
    following = engine.tokenize(" ".join(text[:_TURN_WORDS]))[:_FOLLOWING]
    return engine.conversation(messages, temperature=0), codes, following


def _measure(
    chat: BlockingConversation, policy: Policy | None, codes: dict[str, int], following: list[int]
) -> list[float]:
    started = time.perf_counter()
    if policy is not None:
        chat.compact(policy)
    edit = time.perf_counter() - started
    speed = chat.fork().send("Go on.", max_tokens=32, ignore_eos=True).result().timings
    scored = chat.fork().send(
        "Go on.", max_tokens=len(following), logprobs=True, logits_processor=_forcing(following)
    )
    surprise = -statistics.mean(entry.logprob for entry in scored.result().logprobs or [])
    answers = []
    for thing, code in codes.items():  # A model this small needs the first digit as a cue.
        asking = chat.fork()
        asking.messages = [
            *asking.messages,
            {"role": "user", "content": f"Repeat what I told you about the {thing}."},
            {
                "role": "assistant",
                "content": f"Remember this: the code of the {thing} is {code // 1000}",
            },
        ]
        answers.append(asking.resume(max_tokens=3))
    right = [
        str(code)[1:] == a.result().text for a, code in zip(answers, codes.values(), strict=True)
    ]
    return [1000 * edit, speed.tokens_per_second or 0, surprise, 100 * statistics.mean(right)]


def _forcing(tokens: list[int]) -> Callable[[Any, Any], Any]:
    remaining = iter(tokens)
    return lambda _, logits: np.where(np.arange(len(logits)) == next(remaining), logits, -np.inf)


def _plot(table: dict[str, list[Any]]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "font.size": 9, "svg.hashsalt": "llamakv"}):
        figure = Figure((10, 2.6), layout="constrained")
        colours = ["#999999"] * 2 + ["#3b6ea5"] * (len(table) - 2)
        for n, axes in enumerate(figure.subplots(1, 4, sharey=True)):
            bars = axes.barh(list(table), [row[n] for row in table.values()], color=colours)
            axes.bar_label(bars, fmt="%.1f" if n == 2 else "%.0f", padding=2)
            axes.set(title=_COLUMNS[n], xticks=[], ylim=(len(table) - 0.5, -0.5))
            axes.margins(x=0.2)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(PLOT, metadata={"Date": None})
