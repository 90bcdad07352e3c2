import threading

from llamakv.api.bell import Bell


def test_a_waiter_that_comes_back_during_a_ring_waits_for_the_next():
    bell, woken = Bell(), []

    def wake():
        woken.append(bell.rings)
        if len(woken) < 5:
            bell.call_after(bell.rings, wake)

    bell.call_after(0, wake)
    bell.ring()
    bell.ring()
    assert woken == [1, 2]


def test_a_ring_before_the_wait_is_not_missed():
    bell, woken = Bell(), threading.Event()
    bell.ring()
    bell.call_after(0, woken.set)
    assert woken.is_set()


def test_only_one_timer_runs_at_a_time(monkeypatch):
    bell, started = Bell(), []
    monkeypatch.setattr(threading.Timer, "start", lambda timer: started.append(timer.function))
    for rings in (1, 2):
        bell.ring_in(1)
        bell.ring_in(1)
        assert len(started) == rings
        started[-1]()
        assert bell.rings == rings
