"""The kernels' own error: the KL divergence of the next token from that of exact arithmetic.

Usage: python -m benchmarks.divergence MODEL TYPE... [--isa NAME]... [--no-expert-copy]

The reference has the same quantized weights, stored as F16. A perplexity can move either way by
chance, but a divergence only grows with the error, and so ranks kernels on far less text.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.bare import BareContext, find_model
from benchmarks.perplexity import logprobs, requantize
from llamakv.native.kernels import binding
from llamakv.native.kernels.packing import Budgets


def compare(path: Path, sides: list[tuple[str | None, Budgets]]) -> list[str]:
    """Each side's divergence, and the change of its perplexity from the first side's."""
    exact = logprobs(requantize(path, path.with_name("floats.gguf"), Type.F16), None)
    runs = [logprobs(path, isa, budgets=budgets) for isa, budgets in sides]
    divergences, losses, count = np.zeros(len(sides)), np.zeros(len(sides)), 0
    for (wanted, following), *steps in zip(exact, *runs, strict=True):
        shares, count = np.exp(wanted), count + len(wanted)
        divergences += [(shares * (wanted - rows)).sum() for rows, _ in steps]
        losses -= [rows[np.arange(len(rows)), following].sum() for rows, _ in steps]
    changes = np.expm1((losses - losses[0]) / count)
    return [f"{d:.4f} ({c:+.2%})" for d, c in zip(divergences / count, changes, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="in F16")
    parser.add_argument("types", nargs="+", help="such as Q4_K")
    parser.add_argument("--isa", action="append", choices=binding.ISAS, help="default: the best")
    parser.add_argument("--no-expert-copy", action="store_true", help="each set without one too")
    arguments = parser.parse_args()
    ways = {"": Budgets(sys.maxsize, sys.maxsize)}
    if arguments.no_expert_copy:
        ways[", no copy"] = Budgets(sys.maxsize, 0)
    sides: dict[str, tuple[str | None, Budgets]] = {"llama.cpp": (None, Budgets(0))}
    for isa in arguments.isa or [BareContext.best()]:
        sides |= {isa + way: (isa, budgets) for way, budgets in ways.items()}
    print(f"| Type | {' | '.join(sides)} |\n{'|---' * (1 + len(sides))}|")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.types:
            path = requantize(find_model(arguments.model), Path(folder, "model.gguf"), Type[name])
            print(f"| {name} | {' | '.join(compare(path, [*sides.values()]))} |", flush=True)


if __name__ == "__main__":
    main()
