"""Reads share memory only when that is safe, and keep none afterwards."""

import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llamakv.cache.tiers.buffers import Buffers

MEGABYTE = 1 << 20


def address(data):
    return np.frombuffer(data, np.uint8).ctypes.data


@pytest.fixture
def traced():
    """Gives the bytes that are allocated now, and at the peak."""
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


@pytest.mark.parametrize(
    "view", [lambda data: data[3:9], memoryview, lambda data: np.frombuffer(data, np.uint8)[3:9]]
)
def test_any_view_keeps_its_bytes(view):
    buffers = Buffers()
    first = buffers.lend(16)
    first[:] = bytes(range(16))
    kept = view(first)
    expected = bytes(kept)
    del first
    buffers.lend(16)[:] = bytes(16)
    assert bytes(kept) == expected


def test_a_restore_takes_turns_with_two_buffers_and_keeps_none(traced):
    buffers, addresses = Buffers(), set()
    for header in range(20):
        held = buffers.lend(MEGABYTE + 100 + header)
        assert len(held) == MEGABYTE + 100 + header
        addresses.add(address(held))
    assert len(addresses) == 2
    del held
    now, peak = traced()
    assert now < MEGABYTE / 10
    assert peak < 2.5 * MEGABYTE


def test_a_spare_is_kept_while_another_is_lent_unless_it_is_too_small(traced):
    buffers = Buffers()
    held = buffers.lend(0)
    buffers.lend(MEGABYTE)
    assert MEGABYTE <= traced()[0] < 1.1 * MEGABYTE
    assert len(buffers.lend(3 * MEGABYTE)) == 3 * MEGABYTE
    assert 3 * MEGABYTE <= traced()[0] < 3.1 * MEGABYTE
    assert bytes(held) == b""


def test_threads_never_get_the_same_bytes():
    buffers = Buffers()

    def spoilt(seed):
        pick, held, count = random.Random(seed), [], 0
        for _ in range(500):
            mark = pick.randbytes(1) * pick.randrange(200_000)
            held.append((buffers.lend(len(mark)), mark))
            held[-1][0][:] = mark
            if len(held) > 2:
                data, mark = held.pop(0)
                count += bytes(data) != mark
        return count

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(spoilt, range(4))) == [0] * 4
