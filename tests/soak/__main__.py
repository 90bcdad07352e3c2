"""Drive an engine and a server with everything at once. See docs/soak.md."""

import argparse
import asyncio
import faulthandler
import sys
import tempfile
import time
from pathlib import Path

from tests.soak.run import Plan, soak
from tests.tiny_models import KINDS, write_tiny

_TINY_TOLERANCE, _REAL_TOLERANCE = 0.02, 1.5


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--model", default="llama", help=f"{', '.join(KINDS)}, or a real model")
    parser.add_argument("--seed", type=int, default=0)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--operations", type=int, default=1000)
    length.add_argument("--minutes", type=float)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tolerance", type=float, help="the most that a logprob may differ")
    given = parser.parse_args()
    tiny = given.model in KINDS
    tolerance = given.tolerance or (_TINY_TOLERANCE if tiny else _REAL_TOLERANCE)
    kind = given.model if tiny else None
    plan = Plan(
        given.seed, given.operations, given.minutes, tolerance, threads=given.threads, kind=kind
    )

    def on_round(done):
        # For a hang that blocks the event loop, and with it every timeout.
        faulthandler.dump_traceback_later(5 * plan.patience, exit=True)
        print(f"{done:,} operations", end="\r", file=sys.stderr)

    faulthandler.enable()
    on_round(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_tiny(given.model, folder / "tiny.gguf") if tiny else given.model
        report = asyncio.run(soak(model, folder, plan, on_round))
    print(
        f"{given.model}, seed {plan.seed}: no fault in {report.operations:,} operations and "
        f"{report.seconds:.0f} s ({time.process_time():.0f} s of CPU). "
        f"Logprobs were within {report.worst:.4f} of cold runs, {report.mean:.4f} on average."
    )
    print(", ".join(f"{name} {count:,}" for name, count in sorted(report.seen.items())))
    for name in vars(report.held[0]):
        print(name, *(getattr(held, name) for held in report.held))


if __name__ == "__main__":
    main()
