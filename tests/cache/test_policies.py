from types import SimpleNamespace

import numpy as np

from llamakv import RKV, DropMiddle, DropOldTurns, KeyDiff, SlidingWindow, SnapKV, Span


def view(count=100, **fields):
    base = {"tokens": np.zeros(count), "computed": count, "max_context": 100, "spans": []}
    return SimpleNamespace(**base | fields)


def attending(*positions):
    weights = np.full((2, 4, 100), 1e-3, np.float32)
    weights[:, :, positions] = 0.3
    return lambda last: [weights]


def test_old_turns_go_whole_and_only_as_many_as_needed():
    starts = [("system", 0), ("user", 10), ("tool", 20), ("user", 40), ("user", 65), ("user", 90)]
    spans = [Span(role, start, 0) for role, start in starts]
    assert DropOldTurns()(view(spans=spans)).tolist() == [*range(10), *range(65, 100)]
    assert DropOldTurns(0.01)(view(spans=spans)).tolist() == [*range(10), *range(90, 100)]


def test_the_middle_goes_but_not_the_system_text():
    assert DropMiddle()(view()).tolist() == [*range(25), *range(75, 100)]
    spans = [Span("system", 0, 30), Span("user", 30, 100)]
    assert DropMiddle()(view(spans=spans)).tolist() == [*range(30), *range(80, 100)]


def test_a_sliding_window_keeps_its_sinks():
    assert SlidingWindow(0.2, sinks=2)(view()).tolist() == [0, 1, *range(82, 100)]


def test_keydiff_keeps_unusual_keys_and_unread_tokens():
    keys = np.ones((100, 2, 8), np.float32)
    keys[[30, 60], :, :4] = -1
    keys[45] *= 9  # Length is no sign.
    kept = KeyDiff(0.04, sinks=1, window=1)(view(103, computed=100, keys=[keys]))
    assert kept.tolist() == [0, 30, 60, 99, 100, 101, 102]


def test_snapkv_keeps_what_is_attended_to_with_its_neighbours():
    kept = SnapKV(0.1, sinks=0, window=4, kernel=3)(view(attention=attending(20, 70)))
    assert kept.tolist() == [19, 20, 21, 69, 70, 71, 96, 97, 98, 99]


def test_rkv_drops_repeats_but_for_the_latest_and_spares_what_is_attended_to():
    keys = np.eye(100, dtype=np.float32)
    keys[10:60] = keys[10]
    kept = RKV(0.52, kernel=1)(view(keys=[keys[:, None]], attention=attending(20)))
    assert kept.tolist() == [*range(10), 20, *range(59, 100)]
