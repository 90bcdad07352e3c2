"""Our own time and memory for a job of the usual size, and for one ten times as large.

Nothing is decoded: attention's cost is the model's, and would hide ours.
"""

import itertools
import json
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from llamakv import BlockingEngine
from llamakv.core.events import Text
from llamakv.core.feed import Feed
from llamakv.core.options import check_options, combine
from llamakv.output.partial import Partials
from llamakv.output.processor import OutputProcessor
from llamakv.output.sentences import Sentences
from llamakv.output.writing import write_calls

_GROWTH, _NOISE, _ROUNDS = 10, 1.5, 7
_PROSE = "The tide came in, and the boats rose with it. "


class _Jobs:
    """Each run names things anew, so that no compiled grammar is found in a cache."""

    def __init__(self, engine: BlockingEngine) -> None:
        inner: Any = engine
        self._engine, self._session = engine, inner._inner._port._session
        self._runs = itertools.count()

    def messages(self, count: int) -> None:
        roles = ("user", "assistant")
        turns = [{"role": roles[n % 2], "content": f"{n}. {_PROSE * 4}"} for n in range(count + 1)]
        self._engine.tokenize(turns)

    def tools(self, count: int) -> None:
        tools = self._tools(count)
        self._engine.tokenize([{"role": "user", "content": "Go."}], tools=tools)
        self._call(tools, _PROSE)

    def stops(self, count: int) -> None:
        self._say(_PROSE * 40, stop=[f"The tide came in, and {n}" for n in range(count)])

    def reply(self, characters: int) -> None:
        self._read(_repeated(_PROSE, characters))

    def typed_reply(self, characters: int) -> None:
        schema = {"type": "array", "items": {"type": "string"}, "title": str(next(self._runs))}
        text, partials = json.dumps([_PROSE] * (characters // len(_PROSE))), Partials()
        for event in self._say(text, schema=schema).events:
            partials.push(event.text if isinstance(event, Text) else "")

    def arguments(self, characters: int) -> None:
        self._call(self._tools(1), _repeated(_PROSE, characters))

    def word_asked(self, characters: int) -> None:
        self._engine.tokenize([{"role": "user", "content": "z" * characters}])

    def word_said(self, characters: int) -> None:
        self._read("z" * characters)

    def _tools(self, count: int) -> list[dict[str, Any]]:
        run, properties = next(self._runs), {key: {"type": "string"} for key in "abc"}
        about = {"description": _PROSE, "parameters": {"properties": properties}}
        return [{"name": f"tool_{run}_{n}", **about} for n in range(count)]

    def _call(self, tools: list[dict[str, Any]], value: str) -> None:
        call = {"function": {"name": tools[-1]["name"], "arguments": {"a": value}}}
        feed = self._say(write_calls(self._session.prompts.reply_format, [call]), tools=tools)
        if [call.arguments for call in feed.calls()] != [{"a": value}]:
            raise RuntimeError("The call was not read back.")

    def _read(self, text: str) -> None:
        sentences = Sentences()
        for event in self._say(text).events:
            sentences.push(event.text if isinstance(event, Text) else "")

    def _say(self, text: str, **options: Any) -> Feed:
        """Sample, constrain and parse a reply, from logits that favour this text."""
        compiler, form = self._session.compiler, self._session.prompts.reply_format
        vocabulary, feed = self._session.loaded.model.vocabulary, Feed()
        settings, wanted = combine({"temperature": 0}, check_options(options)), text.encode()
        generation = OutputProcessor(
            settings,
            vocabulary,
            feed,
            room=len(wanted),
            strip=True,
            form=form,
            markers=compiler.markers,
            grammars=compiler.grammars(form, settings),
        )
        tokens: list[int] = []
        at, ended = 0, None
        while ended is None and at < len(wanted):
            logits, before = np.zeros(vocabulary.size, np.float32), len(tokens)
            logits[compiler.tokens(wanted[at : at + 32].decode())[0]] = 1
            ended = generation.step(logits, tokens)
            at += sum(len(vocabulary.piece(token)) for token in tokens[before:])
        generation.flush("stop")
        return feed


def run(model: Path, threads: int) -> bool:
    print("### Ten times the usual size\n")
    print("| Job | Usual size | CPU ms | At ten times | Growth | Growth of peak memory |")
    print("|---|---|---|---|---|---|")
    worst = 0.0
    with BlockingEngine(model, n_threads=threads) as engine:
        jobs = _Jobs(engine)
        for title, job, size in (
            ("Messages", jobs.messages, 100),
            ("Tools", jobs.tools, 30),
            ("Stop strings", jobs.stops, 25),
            ("A reply, as sentences", jobs.reply, 4000),
            ("A typed reply, as partial values", jobs.typed_reply, 4000),
            ("A call's arguments", jobs.arguments, 4000),
            ("One word in a prompt", jobs.word_asked, 20_000),
            ("One word in a reply", jobs.word_said, 4000),
        ):
            usual, large = _seconds(job, size)
            held, most = (_peak(job, n) for n in (size, _GROWTH * size))
            worst = max(worst, large / usual, most / held)
            print(
                f"| {title} | {size:,} | {1e3 * usual:,.1f} | {1e3 * large:,.1f} "
                f"| {large / usual:.1f}x | {most / held:.1f}x |",
                flush=True,
            )
    met = worst <= _GROWTH * _NOISE
    print(f"\n- At most {worst:.1f}x; target {_GROWTH * _NOISE:g}x: {'met' if met else 'MISSED'}\n")
    return met


def _seconds(job: Callable[[int], None], size: int) -> tuple[float, float]:
    """The least CPU time at each size. They take turns, because the machine's speed drifts."""

    def timed(n: int) -> float:
        started = time.process_time()
        job(n)
        return time.process_time() - started

    usual, large = zip(*((timed(size), timed(_GROWTH * size)) for _ in range(_ROUNDS)), strict=True)
    return min(usual), min(large)


def _peak(job: Callable[[int], None], size: int) -> int:
    tracemalloc.start()
    job(size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _repeated(text: str, characters: int) -> str:
    return text * (characters // len(text))


if __name__ == "__main__":
    sys.exit(not run(Path(sys.argv[1]), threads=1))
