"""Race llamakv against llama-server and `llama_cpp.Llama`. Exits with 1 if a target is missed."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import races, report, texts, track
from benchmarks.build import build
from benchmarks.shaped_model import shaped_model
from llamakv.models import resolve, usable_cores
from llamakv.progress import LoadMonitor

_SUITES = ("engine", "kernels", "1b", "footprint")


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", action="append", choices=_SUITES, help="default: all")
    parser.add_argument("--only", default="", help="run the races whose title holds this")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="no AVX-512, on either side")
    parser.add_argument("--ik-server", type=Path, help="ik_llama.cpp's server, as one more peer")
    args = parser.parse_args()

    binaries = build("avx2" if args.avx2 else "native")
    if args.avx2:
        os.environ.update(LLAMA_CPP_LIB_PATH=str(binaries), LLAMAKV_ISA="avx2")
    real = resolve(args.model, LoadMonitor(args.model))
    prompts, all_met = texts.read(real), True
    for suite in args.suite or _SUITES:
        if suite == "footprint":
            command = [sys.executable, "-m", "benchmarks.footprint", str(real), str(args.threads)]
            all_met &= subprocess.run(command, check=False).returncode == 0
            continue
        model = shaped_model(real) if suite == "1b" else real
        print(f"## {suite}: {model.name}, {args.threads} threads\n", flush=True)
        setup = track.Setup(model, args.threads, prompts, binaries / "llama-server", args.ik_server)
        listed = races.kernel_races(real=suite != "1b", avx2=args.avx2)
        listed = races.engine_races() if suite == "engine" else listed
        chosen = [race for race in listed if args.only.lower() in race.title.lower()]
        for race, results in track.run(chosen, setup, args.rounds):
            table, met = report.describe(race, results)
            print(table, flush=True)
            all_met &= met
    return all_met


if __name__ == "__main__":
    sys.exit(not main())
