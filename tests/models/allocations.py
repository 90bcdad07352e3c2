"""Compare a memory plan with what llama.cpp logs as it allocates."""

import re

import pytest

MIB = 2**20


def allocated(log, kinds):
    return MIB * sum(map(float, re.findall(rf"(?:{kinds}) buffer size = +(\S+)", log)))


def check_plan(loaded, lines):
    """`lines` are those of the `llamakv.llama_cpp` logger at INFO, while `loaded` was loading."""
    log = "\n".join(lines)

    def planned(*parts):
        return sum(getattr(need, part) for need in loaded.plan.needs for part in parts)

    weights, kv = allocated(log, "model"), allocated(log, "KV|RS|state")
    assert planned("weights", "packed") == pytest.approx(weights, rel=0.01, abs=MIB / 20)
    assert planned("kv") == pytest.approx(kv, rel=0.01, abs=MIB / 20)
    assert 0.95 < planned("buffers") / allocated(log, "compute|output") < 1.75
