"""Typed output and tool loops, against llama-server. Both sides answer the same HTTP requests."""

import contextlib
import functools
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from benchmarks.servers import Process, Served, Server
from benchmarks.track import Setup
from benchmarks.verdicts import verdicts
from llamakv import BlockingEngine

_ROWS, _TRIAL_ROWS = 200, 16
_DRAFTS = (
    "",
    " --spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8",
)
_SERIAL = [f"-np 1 -c 4096 -fa {flash}{drafts}" for flash in ("on", "off") for drafts in _DRAFTS]
_SLOTS = [
    f"-np 8 -c 8192 {pool}{drafts}"
    for pool in ("-no-kvu -fa on", "-no-kvu -fa off", "-kvu -fa on --no-cache-idle-slots")
    for drafts in _DRAFTS
]
_RULES = (
    "You read notes from a shop, and write each as JSON with the keys customer, product, quantity, "
    "city and urgent. Copy names as they are written. A note is urgent only if it says so. For "
    '"Mia wants 4 lamps sent to Oslo. It can wait." write {"customer": "Mia", "product": "lamps", '
    '"quantity": 4, "city": "Oslo", "urgent": false}.'
)


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid")
    customer: str = Field(max_length=24)
    product: Literal["lamps", "kettles", "chairs", "boots", "clocks"]
    quantity: int = Field(ge=1, le=999)
    city: str = Field(max_length=24)
    urgent: bool


class Ticket(BaseModel):
    model_config = ConfigDict(extra="forbid")
    primary_customer_sentiment: Literal["strongly_dissatisfied", "mostly_neutral", "very_satisfied"]
    responsible_support_department: Literal["billing_and_payments", "shipping_and_delivery"]
    recommended_escalation_level: Literal["no_escalation_needed", "escalate_to_supervisor"]
    customer_requested_a_refund: bool
    preferred_follow_up_channel: Literal["electronic_mail", "telephone_call", "postal_letter"]
    estimated_resolution_days: int = Field(ge=1, le=30)


def _notes(count: int, seed: int) -> list[str]:
    pick = random.Random(seed)
    names = ["Tom", "Aiko", "Omar", "Lena", "Ravi", "Sofia", "Chen", "Nadia", "Paul", "Ines"]
    cities = ["Lima", "Cairo", "Perth", "Lyon", "Osaka", "Quito", "Turin", "Dakar"]
    products = ["lamps", "kettles", "chairs", "boots", "clocks"]
    return [
        f"{pick.choice(names)} wants {pick.randrange(2, 500)} {pick.choice(products)} sent to "
        f"{pick.choice(cities)}. {pick.choice(['It is urgent.', 'It can wait.'])}"
        for _ in range(count)
    ]


def _ask(server: Process, kind: type[BaseModel], note: str) -> bool:
    """Whether the answer is whole. One that is whole and not valid raises."""
    described = {"name": "answer", "schema": kind.model_json_schema()}
    lead = _RULES if kind is Order else "Describe the customer's note as JSON."
    body = {
        "messages": [{"role": "system", "content": lead}, {"role": "user", "content": note}],
        "response_format": {"type": "json_schema", "json_schema": described},
        "temperature": 0,
        "max_tokens": 256,
    }
    choice = server.call("/v1/chat/completions", body)["choices"][0]
    if whole := choice["finish_reason"] == "stop":
        kind.model_validate_json(choice["message"]["content"])
    return bool(whole)


def _over_http(server: Process, kind: type[BaseModel], callers: int, notes: list[str]) -> int:
    with ThreadPoolExecutor(callers) as threads:
        return sum(threads.map(functools.partial(_ask, server, kind), notes))


def _mapped(engine: BlockingEngine, notes: list[str]) -> int:
    rows = engine.map(notes, system=_RULES, schema=Order, temperature=0, max_tokens=256)
    return sum(row.result is not None and isinstance(row.result.parsed, Order) for row in rows)


def _timed(work: Callable[[list[str]], int], notes: list[str]) -> tuple[float, int]:
    started = time.perf_counter()
    whole = work(notes)
    return time.perf_counter() - started, whole


def _fastest(setup: Setup, candidates: list[str], kind: type[BaseModel], callers: int) -> str:
    def seconds(flags: str) -> float:
        with contextlib.closing(_peer(setup, flags)) as server:
            work = functools.partial(_over_http, server, kind, callers)
            work(_notes(callers, -1))
            taken, _ = _timed(work, _notes(_TRIAL_ROWS if callers > 1 else _TRIAL_ROWS // 4, -2))
        print(f"{kind.__name__}: {flags}: {taken:.2f} s", file=sys.stderr)
        return taken

    return min(candidates, key=seconds)


def _peer(setup: Setup, flags: str) -> Server:
    return Server(setup.server, setup.model, setup.threads, [*flags.split(), "--cache-ram", "0"])


def _race(sides: dict[str, Callable[[list[str]], int]], rows: int, rounds: int) -> dict[str, float]:
    samples: dict[str, list[tuple[float, int]]] = {name: [] for name in sides}
    for turn in range(-1, rounds):  # The first round only warms up.
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            samples[name].append(_timed(sides[name], _notes(rows if turn >= 0 else 2, turn + 9)))
    print("| Side | Median s | Range | Rows a second | Whole and valid |\n|---|---|---|---|---|")
    medians = {}
    for name, (_, *taken) in samples.items():
        seconds, whole = zip(*taken, strict=True)
        medians[name] = median = statistics.median(seconds)
        spread = f"{min(seconds):.3g}-{max(seconds):.3g}"
        print(
            f"| {name} | {median:.3g} | {spread} | {rows / median:.3g} | {min(whole)} of {rows} |"
        )
    print(flush=True)
    return medians


def _tool_loop(engine: BlockingEngine) -> tuple[int, int, int]:
    """Over ten steps: tokens in the last prompt and reply, decoded in all, and decoded again."""

    def read_sensor(room: Literal["kitchen", "cellar", "attic"]) -> dict[str, Any]:
        """Read the thermometer in a room."""
        return {"room": room, "celsius": random.Random(room).randrange(30)}

    engine.reset()
    before, usages = engine.stats(), []
    messages: list[Any] = [
        {"role": "user", "content": "Read every room's temperature, again and again."}
    ]
    for _ in range(10):  # A model this small never calls on its own, so each step is made to.
        reply = engine.chat(messages, tools=[read_sensor], tool_choice="read_sensor", max_steps=1)
        [call] = (result := reply.result()).tool_calls
        told = {
            "role": "tool",
            "tool_call_id": call.id,
            "content": str(read_sensor(**call.arguments)),
        }
        messages += [*result.messages, told]
        usages.append(result.usage)
    after = engine.stats()
    new = [b.prompt_tokens - a.total_tokens for a, b in pairwise(usages)]
    computed = [usage.prompt_tokens - usage.cached_tokens for usage in usages[1:]]
    print(f"Results and markers in each step: {new}. Prompt tokens computed: {computed}.\n")
    unused_drafts = (
        after.drafted_tokens
        - before.drafted_tokens
        - after.accepted_tokens
        + before.accepted_tokens
    )
    decoded = after.decoded_tokens - before.decoded_tokens - unused_drafts
    return usages[-1].total_tokens, decoded, max(0, decoded - usages[-1].total_tokens)


def run(setup: Setup, rounds: int) -> bool:
    serial, slots = _fastest(setup, _SERIAL, Order, 1), _fastest(setup, _SLOTS, Order, 8)
    lone = _fastest(setup, _SERIAL, Ticket, 1)
    with contextlib.ExitStack() as stack:
        ours, one, eight, single = (
            stack.enter_context(contextlib.closing(server))
            for server in (
                Served(setup.model, setup.threads, {}),
                *(_peer(setup, f) for f in (serial, slots, lone)),
            )
        )
        engine = stack.enter_context(BlockingEngine(setup.model, n_threads=setup.threads))
        print(f"### {_ROWS} extractions\n")
        sides: dict[str, Callable[[list[str]], int]] = {
            "llamakv serve, 16 callers": functools.partial(_over_http, ours, Order, 16),
            "llamakv, map": functools.partial(_mapped, engine),
            f"llama-server `{serial}`": functools.partial(_over_http, one, Order, 1),
            f"llama-server `{slots}`": functools.partial(_over_http, eight, Order, 8),
        }
        served, _, one_at_a_time, batched = _race(sides, _ROWS, rounds).values()
        print("### One object with long keys and enums\n")
        sides = {
            "llamakv serve": functools.partial(_over_http, ours, Ticket, 1),
            f"llama-server `{lone}`": functools.partial(_over_http, single, Ticket, 1),
        }
        our_object, their_object = _race(sides, 1, 3 * rounds).values()
        total, decoded, again = _tool_loop(engine)
    leads = {
        "Extractions against one at a time": (one_at_a_time / served, 3),
        "Extractions against 8 slots": (batched / served, 1),
        "One object": (their_object / our_object, 2),
    }
    checks = {
        f"{name}: {lead:.2f}x; target {goal}x": lead >= goal for name, (lead, goal) in leads.items()
    }
    checks[
        f"Ten steps end at {total:,} tokens, and decoded {decoded:,}; target none twice"
    ] = not again
    return verdicts("Typed output and tools", checks)
