"""Replay a coding agent's run on `llamakv serve` and llama-server, with a restart half way.

Both get the same chat completions. Each step's prompt is the one before, what the model wrote, a
recorded call and its result.
"""

import argparse
import inspect
import json
import shlex
import shutil
import statistics
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.build import build
from benchmarks.sdist import llama_cpp_source
from benchmarks.servers import Process, Served, Server
from benchmarks.shapes import shaped_model
from benchmarks.texts import words
from benchmarks.verdicts import verdicts
from llamakv import BlockingEngine
from llamakv.core.progress import LoadMonitor
from llamakv.host import usable_cores
from llamakv.models import resolve

Json = dict[str, Any]

STEPS = 20
SHAPES = ("small-dense", "small-hybrid")
OURS = "llamakv"
FLAGS = {
    "defaults": "",
    "best": "-np 2 -c 65536 -cram 0 -fa on",
}
"""llama-server's. With any but its defaults, the agent has a slot, which is saved and restored."""

_TOOLS = (shutil.copyfile, shutil.copytree, shutil.move, shutil.rmtree, shutil.which, shlex.split)
_LINES_READ = 30
_WRITTEN = 32
_DIGIT = "7"
"""All that the model writes. A run of digits is tokenized as it was sampled, on any server."""


@dataclass(frozen=True)
class Replay:
    """The bodies of an agent's requests."""

    steps: list[Json]
    sides: list[Json]
    """A request for a title, after each step but the last."""


@dataclass
class Run:
    """One replay on one server. The lists have an entry for each step."""

    prompts: list[int] = field(default_factory=list)
    computed: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    side_seconds: float = 0
    restart_seconds: float = 0

    @property
    def total(self) -> float:
        return sum(self.seconds) + self.side_seconds + self.restart_seconds

    def repeated(self) -> int:
        """The tokens that a step computed although the step before had computed them too."""
        held = [0, *(prompt + _WRITTEN - 1 for prompt in self.prompts[:-1])]
        new = (now - before for before, now in zip(held, self.prompts, strict=True))
        return sum(max(0, done - due) for done, due in zip(self.computed, new, strict=True))


def record(real: Path, template: Path, tokens: int) -> Replay:
    """Tools, instructions and files from Python's library, with a first prompt of `tokens`."""
    tools = [_describe(function) for function in _TOOLS]
    task = {"role": "user", "content": "Find out how argparse wraps its help, and explain it."}
    with BlockingEngine(
        real, n_ctx=256, kernels="llama.cpp", chat_template=template.read_text()
    ) as engine:
        rest = len(engine.tokenize([{"role": "system", "content": ""}, task], tools=tools))
        system = engine.detokenize(engine.tokenize(" ".join(words()[:tokens]))[: tokens - rest])
        (digit,) = engine.tokenize(_DIGIT)
    # Random weights write broken UTF-8, which llama-server answers with an error.
    writing = {"temperature": 0, "logit_bias": {str(digit): 100}}
    messages: list[Json] = [{"role": "system", "content": system}, task]
    steps, sides = [], []
    for call, result in _reads():
        steps.append({"messages": messages, "tools": tools, "max_tokens": _WRITTEN, **writing})
        messages = [*messages, call, result]
        asked = [
            {"role": "system", "content": "Give this part of a file a title of a few words."},
            {"role": "user", "content": result["content"]},
        ]
        sides.append({"messages": asked, "max_tokens": 8, **writing})
    return Replay(steps, sides[:-1])


def _describe(function: Callable[..., Any]) -> Json:
    arguments = {name: {"type": "string"} for name in inspect.signature(function).parameters}
    described = {
        "name": function.__name__,
        "description": inspect.getdoc(function),
        "parameters": {"type": "object", "properties": arguments},
    }
    return {"type": "function", "function": described}


def _reads() -> Iterator[tuple[Json, Json]]:
    lines = inspect.getsource(argparse).splitlines()
    for step in range(STEPS):
        start = 200 + step * _LINES_READ
        function = {"name": "which", "arguments": json.dumps({"cmd": f"argparse.py:{start}"})}
        call = {"id": f"call_{step}", "type": "function", "function": function}
        text = textwrap.dedent("\n".join(lines[start : start + _LINES_READ])).strip()
        yield (
            {"role": "assistant", "content": _DIGIT * _WRITTEN, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": text},
        )


def play(replay: Replay, start: Callable[[], Process], *, slots: bool) -> Run:
    run = Run()
    server = start()
    try:
        for step, body in enumerate(replay.steps):
            if step == STEPS // 2:
                began = time.perf_counter()
                server = _restart(server, start, slots=slots)
                run.restart_seconds = time.perf_counter() - began
            usage, seconds = _ask(server, body | ({"id_slot": 0} if slots else {}))
            run.prompts.append(usage["prompt_tokens"])
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            run.computed.append(usage["prompt_tokens"] - cached)
            run.seconds.append(seconds)
            for side in replay.sides[step : step + 1]:
                run.side_seconds += _ask(server, side | ({"id_slot": 1} if slots else {}))[1]
    finally:
        server.close()
    return run


def _restart(server: Process, start: Callable[[], Process], *, slots: bool) -> Process:
    if slots:
        server.call("/slots/0?action=save", {"filename": "agent"})
    server.stop()
    server = start()
    if slots:
        server.call("/slots/0?action=restore", {"filename": "agent"})
    return server


def _ask(server: Process, body: Json) -> tuple[Json, float]:
    began = time.perf_counter()
    usage = server.call("/v1/chat/completions", body)["usage"]
    if usage["completion_tokens"] != body["max_tokens"]:
        raise RuntimeError(f"The server wrote {usage['completion_tokens']} tokens.")
    return usage, time.perf_counter() - began


def race(
    replay: Replay, model: Path, template: Path, threads: int, side: str, flags: dict[str, str]
) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        if side == OURS:
            # Drafts would copy the one digit that the model writes here.
            options = {"cache_dir": folder, "cache_dir_size": "8GiB", "speculation": False}
            options["chat_template"] = template.read_text()
            return play(replay, partial(Served, model, threads, options), slots=False)
        given = shlex.split(flags[side])
        common = ["--chat-template-file", str(template), "--slot-save-path", f"{folder}/"]
        start = partial(Server, build("native") / "llama-server", model, threads, given + common)
        return play(replay, start, slots=bool(given))


def report(shape: str, runs: dict[str, list[Run]], flags: dict[str, str]) -> bool:
    print(f"### A coding agent on {shape}\n")
    print(
        "| Side | Computed | Again | Total s | Range | First step | Later steps | Sides | Restart |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    for side, rounds in runs.items():
        totals = [run.total for run in rounds]
        run = rounds[totals.index(statistics.median_low(totals))]
        name = side if side == OURS else f"llama-server `{flags[side] or 'defaults'}`"
        print(
            f"| {name} | {sum(run.computed):,} | {run.repeated():,} | {run.total:.1f} "
            f"| {min(totals):.1f}-{max(totals):.1f} | {run.seconds[0]:.1f} "
            f"| {sum(run.seconds[1:]):.1f} | {run.side_seconds:.1f} | {run.restart_seconds:.1f} |"
        )
    print(flush=True)
    if OURS not in runs:
        return True
    again = max(run.repeated() for run in runs[OURS])
    prompts = runs[OURS][0].prompts
    claim = f"Prompts of {prompts[0]:,} to {prompts[-1]:,} tokens. {again} computed again; target 0"
    return verdicts(f"Each step on {shape} computes only what is new", {claim: again == 0})


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coding_agent", description=__doc__)
    parser.add_argument("--shape", action="append", help=f"default: {', '.join(SHAPES)}")
    parser.add_argument("--side", action="append", help=f"default: {OURS}, {', '.join(FLAGS)}")
    parser.add_argument("--flags", action="append", default=[], help="llama-server's, to try")
    parser.add_argument("--tokens", type=int, default=15_000, help="in the first prompt")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    real = resolve(name, LoadMonitor(name))
    template = llama_cpp_source() / "models/templates/Qwen-Qwen2.5-7B-Instruct.jinja"
    replay = record(real, template, args.tokens)
    flags = FLAGS | {given: given for given in args.flags}
    sides = [*(args.side or ()), *args.flags] or [OURS, *FLAGS]
    all_met = True
    for shape in args.shape or SHAPES:
        model = shaped_model(shape, real)
        runs: dict[str, list[Run]] = {side: [] for side in sides}
        for _ in range(args.rounds):
            for side in sides:
                runs[side].append(race(replay, model, template, args.threads, side, flags))
        all_met &= report(shape, runs, flags)
    return all_met


if __name__ == "__main__":
    sys.exit(not main())
