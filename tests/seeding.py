"""Makes requests with no seed differ from each other, and be the same in every run of a test.

`python -m tests.seeding SCRIPT` runs a script so.
"""

import random
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

from llamakv.output import sampler


def seeded_random(name):
    """What takes the place of the sampler's `random` module."""
    seeds = random.Random(name)

    def generator(seed=None):
        return random.Random(seeds.random() if seed is None else seed)

    return SimpleNamespace(Random=generator)


if __name__ == "__main__":
    del sys.argv[0]
    sampler.random = seeded_random(Path(sys.argv[0]).name)
    runpy.run_path(sys.argv[0], run_name="__main__")
