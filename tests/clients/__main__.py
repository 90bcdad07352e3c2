"""Run other people's agents against a server: `python -m tests.clients [NAME ...]`, on Linux.

They take 2 GB, so the suite does not run them. They run in a network namespace that has only
loopback. The model is a tiny recurrent one behind Qwen3.5's template, which is told what to say: a
thought and a call, and then an answer.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.sdist import llama_cpp_source
from llamakv import BlockingEngine
from llamakv.server import create_app
from llamakv.server.ignoring import HEADER
from tests.clients import programs
from tests.engines import saying
from tests.server.serving import listening
from tests.tiny_models import write_tiny

NOTE = "The key is under the third flowerpot."
ANSWER = "It tells where the key is."


class Recorder:
    """An ASGI app around another. It keeps each POST's body, status and ignored fields."""

    def __init__(self, app):
        self.app = app
        self.exchanges = []

    async def __call__(self, scope, receive, send):
        exchange = {"path": scope.get("path"), "body": "", "answer": ""}
        if scope.get("method") == "POST":
            self.exchanges.append(exchange)

        async def receiving():
            message = await receive()
            exchange["body"] += message.get("body", b"").decode(errors="replace")
            return message

        async def sending(message):
            if message["type"] == "http.response.start":
                exchange["status"] = message["status"]
                exchange["ignored"] = dict(message["headers"]).get(HEADER.encode(), b"").decode()
            exchange["answer"] += message.get("body", b"").decode()
            await send(message)

        await self.app(scope, receiving, sending)


def turn(tool, arguments):
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    listed = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    call = f"<tool_call>\n<function={tool}>\n{listed}</function>\n</tool_call>"
    return f"<think>\nI will use {tool}.\n</think>\n\n{call}"


def try_one(name, model, options):
    """A line of the report, and whether the agent read the note and gave the answer."""
    program = programs.PROGRAMS[name]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        work = Path(folder, "work")
        work.mkdir()
        (work / "note.txt").write_text(NOTE)
        turns = [turn(*call).replace("$WORK", str(work)) for call in program.calls]
        say = saying(*turns, f"<think>\nDone.\n</think>\n\n{ANSWER}")
        stalls = [options.stall]

        def steer(ids, logits):
            time.sleep(stalls.pop() if stalls else 0)
            return say(ids, logits)

        defaults = {"logits_processor": steer, "temperature": 0}
        with BlockingEngine(model, n_threads=1, n_ctx=131072, defaults=defaults) as engine:
            recorder = Recorder(create_app(engine._inner))
            with listening(recorder) as url:
                done = programs.run(program, url, Path(folder), 240 + options.stall)
            stats = engine.stats()
    exchanges = recorder.exchanges
    if options.keep:
        (options.keep / f"{name}.json").write_text(json.dumps(exchanges))
    passed = (
        {exchange["status"] for exchange in exchanges} == {200}
        and len({exchange["body"] for exchange in exchanges}) == len(exchanges)  # No retry.
        and any(NOTE in exchange["body"] for exchange in exchanges)
        and ANSWER in done.stdout
    )
    ignored = {name for e in exchanges for name in e["ignored"].split(", ") if name}
    line = (
        f"{name}: {'passed' if passed else 'FAILED'}, {len(exchanges)} requests, "
        f"{stats.cached_tokens:,} of {stats.prompt_tokens:,} prompt tokens cached, "
        f"ignored: {', '.join(sorted(ignored)) or 'nothing'}"
    )
    return line if passed else f"{line}\n{done.stdout[-800:]}\n{done.stderr[-800:]}", passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Default: {', '.join(programs.PROGRAMS)}")
    parser.add_argument("--stall", type=float, default=0, help="Seconds before the first token.")
    parser.add_argument("--keep", type=Path, help="A folder for the requests and their answers.")
    parser.add_argument("--template", default="Qwen3.5-4B", help="One with the same calls.")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    template = llama_cpp_source() / f"models/templates/{options.template}.jinja"
    if not options.isolated:
        programs.install()
        again = [sys.executable, "-m", __package__, "--isolated", *sys.argv[1:]]
        isolating = ["unshare", "--net", "--map-root-user", "sh", "-c"]
        return subprocess.run(
            [*isolating, 'ip link set lo up && exec "$@"', "-", *again]
        ).returncode

    names = options.names or list(programs.PROGRAMS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tiny.gguf")
        model = write_tiny("mamba", path, chat_template=template.read_text(), context_length=131072)
        failures = 0
        with ThreadPoolExecutor(len(names) if options.stall else 1) as pool:
            for line, passed in pool.map(lambda name: try_one(name, model, options), names):
                print(line, flush=True)
                failures += not passed
    return failures


if __name__ == "__main__":
    sys.exit(main())
