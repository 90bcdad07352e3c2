"""What importing and opening an engine cost its host: python -m benchmarks.opening MODEL

Each sample is a fresh process, because most of the cost is in first imports.
"""

import asyncio
import json
import statistics
import subprocess
import sys
import time

_SAMPLES = 5
_TICK_SECONDS = 0.001
_MOST_STALL_SECONDS = 0.05


async def _longest_stall(model: str) -> dict[str, float]:
    """The longest that another task waits for the event loop while an engine opens."""
    started = time.process_time()
    from llamakv import Engine

    figures = {"import": time.process_time() - started, "stall": 0.0, "stall_cpu": 0.0}
    opening = asyncio.create_task(Engine.open(model))
    while not opening.done():
        wall, cpu = time.perf_counter(), time.process_time()
        await asyncio.sleep(_TICK_SECONDS)
        late = time.perf_counter() - wall - _TICK_SECONDS
        figures["stall"] = max(figures["stall"], late)
        # Without the time in which other programs had the cores.
        figures["stall_cpu"] = max(figures["stall_cpu"], min(late, time.process_time() - cpu))
    await opening.result().aclose()
    return figures


def run(model: str) -> bool:
    """Print the figures, and say whether the stall is within its target."""
    command = [sys.executable, "-m", "benchmarks.opening", model, "--sample"]
    subprocess.run(command, check=True, capture_output=True)  # Any download and trial run.
    samples = [json.loads(subprocess.check_output(command)) for _ in range(_SAMPLES)]
    titles = {
        "import": "`from llamakv import Engine`, CPU time",
        "stall": "Longest stall of the event loop while opening",
        "stall_cpu": "The same, counting only this process's CPU time",
    }
    print("| Measure | Median ms | Range |\n|---|---|---|")
    for key, title in titles.items():
        values = sorted(1000 * sample[key] for sample in samples)
        print(f"| {title} | {statistics.median(values):.0f} | {values[0]:.0f}-{values[-1]:.0f} |")
    return bool(statistics.median(sample["stall"] for sample in samples) < _MOST_STALL_SECONDS)


if __name__ == "__main__":
    if "--sample" in sys.argv:
        print(json.dumps(asyncio.run(_longest_stall(sys.argv[1]))))
    else:
        sys.exit(not run(sys.argv[1]))
