"""Race llamakv against llama-server and `llama_cpp.Llama`. Exits with 1 if a target is missed."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import (
    builds,
    busy_host,
    classifying,
    dropping,
    embedding,
    fairness,
    full_size,
    headline,
    hybrids,
    lookup,
    opening,
    pictures,
    races,
    report,
    restarts,
    scaling,
    serving,
    structured,
    texts,
    track,
)
from benchmarks.build import build
from benchmarks.shapes import shaped_model
from llamakv.core.progress import LoadMonitor
from llamakv.host import usable_cores
from llamakv.models import resolve

_SUITES = (
    "engine",
    "kernels",
    "1b",
    "shapes",
    "builds",
    "busy_host",
    "opening",
    "footprint",
    "tiers",
    "restarts",
    "lookup",
    "hybrids",
    "voice",
    "long_chat",
    "dropping",
    "structured",
    "classifying",
    "embedding",
    "pictures",
    "serving",
    "fairness",
    "scaling",
)


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", action="append", choices=_SUITES, help="default: all")
    parser.add_argument("--only", default="", help="run the races whose title holds this")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="no AVX-512, on either side")
    parser.add_argument("--ik-server", type=Path, help="ik_llama.cpp's server, as one more peer")
    parser.add_argument("--portable", type=Path, help="the cpu-portable preset's libraries")
    parser.add_argument("--plot", action="store_true", help="then draw the README's plot")
    args = parser.parse_args()

    binaries = build("avx2" if args.avx2 else "native")
    if args.avx2:
        os.environ.update(LLAMA_CPP_LIB_PATH=str(binaries), LLAMAKV_ISA="avx2")
    real = resolve(args.model, LoadMonitor(args.model))
    prompts, all_met = texts.read(real), True
    for suite in args.suite or _SUITES:
        model = shaped_model("dense-q4_k_m", real) if suite == "1b" else real
        print(f"## {suite}: {model.name}, {args.threads} threads\n", flush=True)
        setup = track.Setup(model, args.threads, prompts, binaries / "llama-server", args.ik_server)
        all_met &= _run(suite, setup, args)
    if args.plot:
        headline.draw()
    return all_met


def _run(suite: str, setup: track.Setup, args: argparse.Namespace) -> bool:
    if suite in ("footprint", "long_chat"):  # They measure memory, so each gets a new process.
        command = [sys.executable, "-m", f"benchmarks.{suite}", str(setup.model), str(args.threads)]
        return subprocess.run(command, check=False).returncode == 0
    if own := {"lookup": lookup.run, "structured": structured.run, "serving": serving.run}.get(
        suite
    ):
        return own(setup, args.rounds)
    if suite == "classifying":
        return classifying.run(setup, args.rounds)
    if suite == "embedding":
        return embedding.run(setup.server, args.threads, args.rounds)
    if suite == "pictures":
        return pictures.run(setup, args.rounds)
    if suite == "hybrids":
        return hybrids.run(setup, args.rounds)
    if suite == "shapes":
        return full_size.run(setup, args.rounds, args.only)
    if suite == "busy_host":
        return busy_host.run(setup.model, args.threads, args.rounds, args.only)
    if suite == "fairness":
        return fairness.run(setup.model, args.threads, args.rounds, args.only)
    if suite == "opening":
        return opening.run(str(setup.model))
    if suite == "scaling":
        return scaling.run(setup.model, args.threads)
    if suite == "dropping":
        dropping.run(setup.model, args.threads, args.rounds)
        return True
    if suite == "restarts":
        finished = restarts.run(setup, args.rounds, args.only)
    elif suite == "builds":
        finished = builds.run(setup, args.rounds, args.only, args.portable)
    else:
        lists = {
            "engine": races.engine_races,
            "tiers": races.tier_races,
            "voice": races.voice_races,
        }
        listed = (
            lists[suite]()
            if suite in lists
            else races.kernel_races(real=suite != "1b", avx2=args.avx2)
        )
        chosen = [race for race in listed if args.only.lower() in race.title.lower()]
        finished = track.run(chosen, setup, args.rounds)
    all_met = True
    for race, results in finished:
        table, met = report.describe(race, results)
        print(table, flush=True)
        all_met &= met
    return all_met


if __name__ == "__main__":
    sys.exit(not main())
