"""Classify 200 rows into 5 labels, against scoring each label through llama-server.

llama-server gives no logprobs for a prompt. So for each label it is made to say that label's
tokens, and reports their probabilities. Its prompt cache keeps the row between labels.
"""

import contextlib
import functools
import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from benchmarks.servers import Process, Served, Server
from benchmarks.track import Setup
from benchmarks.verdicts import verdicts
from llamakv import BlockingEngine

_ROWS, _TRIAL_ROWS, _TARGET = 200, 16, 3
_LABELS = ["billing", "delivery", "returns", "technical support", "account access"]
_SYSTEM = f"Name the team that should read the customer's note: {', '.join(_LABELS)}."
_FLAGS = [
    "-np 1 -c 2048 -fa on",
    "-np 1 -c 2048 -fa off",
    "-np 8 -c 4096 -no-kvu -fa on",
    "-np 8 -c 4096 -no-kvu -fa off",
    "-np 8 -c 4096 -kvu -fa on --no-cache-idle-slots",
    "-np 16 -c 4096 -no-kvu -fa off",
]
_NOTES = [
    "I was charged twice for the {item}, order {number}.",
    "Order {number} with my {item} has still not arrived.",
    "The {item} from order {number} is the wrong size, and I want to send it back.",
    "My {item} shows error {number} and will not turn on.",
    "I cannot log in to see my {item}, and code {number} is refused.",
]
Side = Callable[[list[str]], list[str]]


def _notes(count: int, seed: int) -> list[str]:
    pick = random.Random(seed)
    items = ["lamp", "kettle", "radio", "heater", "clock", "camera", "speaker", "printer"]
    return [
        pick.choice(_NOTES).format(item=pick.choice(items), number=pick.randrange(100, 9999))
        for _ in range(count)
    ]


def _messages(note: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": note}]


def _mapped(engine: BlockingEngine, notes: list[str]) -> list[str]:
    rows = engine.map(notes, labels=_LABELS, system=_SYSTEM)
    return [row.result.text if row.result else "" for row in rows]


def _served(server: Process, notes: list[str]) -> list[str]:
    def classify(note: str) -> str:
        body = {"messages": _messages(note), "labels": _LABELS}
        return str(server.call("/classify", body)["label"])

    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(classify, notes))


def _label_by_label(server: Server, engine: BlockingEngine, notes: list[str]) -> list[str]:
    """Each caller keeps to one slot. The server is spared the template and the tokenizer."""
    labels = {label: engine.tokenize(label, add_bos=False) for label in _LABELS}
    slots = SimpleQueue[int]()
    for slot in range(count := len(server.call("/slots"))):
        slots.put(slot)

    def logprob(prompt: list[int], slot: int, label: str) -> float:
        ids = labels[label]
        body = {"prompt": prompt, "id_slot": slot, "n_predict": len(ids), "cache_prompt": True}
        body |= {"grammar": "root ::= " + " ".join(f"<[{token}]>" for token in ids)}
        entries = server.call("/completion", body | {"n_probs": 1, "temperature": 0})
        said = entries["completion_probabilities"]
        assert [entry["id"] for entry in said] == ids, entries
        return float(sum(entry["logprob"] for entry in said))

    def classify(note: str) -> str:
        prompt, slot = engine.tokenize(_messages(note)), slots.get()
        try:
            return max(_LABELS, key=functools.partial(logprob, prompt, slot))
        finally:
            slots.put(slot)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(classify, notes))


def _timed(side: Side, notes: list[str]) -> tuple[float, list[str]]:
    started = time.perf_counter()
    labels = side(notes)
    return time.perf_counter() - started, labels


def _peer(setup: Setup, flags: str) -> contextlib.closing[Server]:
    arguments = [*flags.split(), "--cache-ram", "0"]
    return contextlib.closing(Server(setup.server, setup.model, setup.threads, arguments))


def _fastest(setup: Setup, engine: BlockingEngine) -> str:
    def seconds(flags: str) -> float:
        with _peer(setup, flags) as server:
            side = functools.partial(_label_by_label, server, engine)
            side(_notes(len(server.call("/slots")), -1))
            taken, _ = _timed(side, _notes(_TRIAL_ROWS, -2))
        print(f"{flags}: {taken:.2f} s", file=sys.stderr)
        return taken

    return min(_FLAGS, key=seconds)


def run(setup: Setup, rounds: int, flags: str | None = None) -> bool:
    """`flags` are llama-server's. By default the fastest of a short trial are taken."""
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(BlockingEngine(setup.model, n_threads=setup.threads))
        flags = flags or _fastest(setup, engine)
        ours = stack.enter_context(contextlib.closing(Served(setup.model, setup.threads, {})))
        peer = stack.enter_context(_peer(setup, flags))
        sides: dict[str, Side] = {
            "llamakv serve, 16 callers": functools.partial(_served, ours),
            "llamakv, map": functools.partial(_mapped, engine),
            f"llama-server `{flags}`": functools.partial(_label_by_label, peer, engine),
        }
        samples: dict[str, list[tuple[float, list[str]]]] = {name: [] for name in sides}
        for side in sides.values():
            side(_notes(_TRIAL_ROWS, -3))
        for turn in range(rounds):
            for name in list(sides)[:: -1 if turn % 2 else 1]:
                samples[name].append(_timed(sides[name], _notes(_ROWS, turn)))
    print(f"### {_ROWS} rows into {len(_LABELS)} labels\n")
    print("| Side | Median s | Range | Labels like llama-server's |\n|---|---|---|---|")
    medians = []
    theirs = [*itertools.chain(*(labels for _, labels in [*samples.values()][-1]))]
    for name, taken in samples.items():
        seconds, labels = zip(*taken, strict=True)
        medians.append(statistics.median(seconds))
        alike = sum(a == b for a, b in zip(itertools.chain(*labels), theirs, strict=True))
        spread = f"{min(seconds):.3g}-{max(seconds):.3g}"
        print(f"| {name} | {medians[-1]:.3g} | {spread} | {alike} of {len(theirs)} |")
    print()
    lead = medians[-1] / medians[0]
    return verdicts("Classifying", {f"{lead:.2f}x; target {_TARGET}x": lead >= _TARGET})
