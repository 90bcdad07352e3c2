"""A thousand turns within 2,048 tokens. Run in a fresh process."""

import statistics
import sys
from pathlib import Path

import psutil

from benchmarks.texts import words
from benchmarks.verdicts import verdicts
from llamakv import BlockingEngine, DropOldTurns


def main(model: Path, threads: int) -> bool:
    text, turns, overflowing, memory = words(), list[float](), list[float](), list[float]()
    with BlockingEngine(model, n_threads=threads) as engine:
        chat = engine.conversation(system="Be brief.", max_context=2048, overflow=DropOldTurns())
        for n in range(1000):
            message = " ".join(text[12 * n : 12 * n + 12])
            result = chat.send(message, max_tokens=4, temperature=0, ignore_eos=True).result()
            turns.append(result.timings.total)
            memory.append(psutil.Process().memory_info().rss / 1e6)
            if result.usage.dropped_tokens:
                overflowing.append(result.timings.total)
                kept = result.usage.prompt_tokens - result.usage.dropped_tokens
        tokens = engine.tokenize(" ".join(text[:2000]))[:kept]
        cold = [engine.complete(tokens, max_tokens=4, cache=False).result() for _ in range(3)]
    early, late = statistics.mean(turns[100:200]), statistics.mean(turns[-100:])
    before, after = max(memory[100:200]), max(memory[-100:])
    flat = after < 1.02 * before
    dropping = statistics.median(overflowing)
    recomputing = statistics.median(result.timings.total for result in cold)
    return verdicts(
        "1,000 turns with max_context=2048",
        {
            f"Turns 100 to 200 took {1e3 * early:.0f} ms each, and the last hundred "
            f"{1e3 * late:.0f} ms; target the same (10%)": late < 1.1 * early,
            f"Resident: {before:.0f} MB, then {after:.0f} MB; target flat (2%)": flat,
            f"A turn that overflows: {1e3 * dropping:.0f} ms (median of {len(overflowing)}). "
            f"Recomputing its {kept:,} tokens: {1e3 * recomputing:.0f} ms, "
            f"{recomputing / dropping:.1f}x; target 10x": recomputing > 10 * dropping,
        },
    )


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), int(sys.argv[2])))
