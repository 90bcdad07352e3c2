"""The thread count on made-up machines."""

from pathlib import Path

import pytest

from llamakv.host import CoreUse, idle_seconds
from llamakv.worker.scheduling.thread_count import ThreadCount


class Machine:
    """A step takes 20 ms on one core, and three times as long if any thread shares its core."""

    def __init__(self, cores):
        self.free = self.threads = cores
        self.noise, self.preemptions_when_crowded = 0, 300
        self.shows_idle_time, self.useless_cpus, self.idle = False, 0, 0
        self.count = ThreadCount(cores, self.apply, lambda: self.idle)

    def apply(self, threads):
        self.threads = threads

    def run(self, seconds):
        """The share of the best possible steps that it gets done."""
        steps, left = 0, seconds
        while left > 0:
            crowded = self.threads > self.free
            took = 0.06 / self.free if crowded else 0.02 / self.threads
            preemptions = took * (self.preemptions_when_crowded * crowded + self.noise)
            busy = min(self.threads, self.free)
            self.idle += took * (self.free - busy + self.useless_cpus) * self.shows_idle_time
            self.count.learn(1, took, CoreUse(took * busy, preemptions))
            self.count.prepare(1, paused=0)
            steps, left = steps + 1, left - took
        return steps * 0.02 / self.free / seconds


@pytest.mark.parametrize(("cores", "free"), [(2, 1), (8, 7), (8, 4), (16, 9)])
def test_the_threads_follow_the_free_cores_down_and_up(cores, free):
    machine = Machine(cores)
    assert machine.run(10) > 0.999
    machine.free = free
    machine.run(30)
    assert machine.run(60) > 0.95
    machine.free = cores
    machine.run(20)
    assert machine.threads == cores


def test_a_trial_is_judged_against_the_slow_steps_that_caused_it():
    machine = Machine(2)
    for _ in range(35):
        machine.count.learn(1, 0.007, CoreUse(0.014))
    machine.count.learn(1, 12 * 0.021, CoreUse(24 * 0.021, 40), steps=12)
    machine.count.learn(1, 7 * 0.017, CoreUse(7 * 0.017), steps=7)
    assert machine.threads == 1


@pytest.mark.parametrize(("tokens", "paused", "threads"), [(1, 0, 1), (1, 60, 2), (512, 0, 2)])
def test_a_trial_of_fewer_threads_runs_only_on_steps_like_the_last(tokens, paused, threads):
    machine = Machine(2)
    machine.count.learn(512, 2.5, CoreUse(5))
    machine.count.learn(1, 0.11, CoreUse(0.2, 40))
    assert machine.threads == 1
    machine.count.prepare(tokens, paused)
    assert machine.threads == threads


def misled_by_one_slow_step():
    machine = Machine(2)
    machine.run(1)
    machine.count.learn(1, 0.1, CoreUse(0.1, 20))
    machine.run(0.4)
    assert machine.threads == 1
    return machine


def test_a_trial_may_begin_as_a_prefill_ends():
    machine = misled_by_one_slow_step()
    machine.count.learn(100, 0.2, CoreUse(0.2))
    machine.count.rest(3)
    machine.count.learn(100, 0.2, CoreUse(0.2))
    machine.run(0.2)
    assert machine.threads == 2


@pytest.mark.parametrize(("preemptions", "threads"), [(0, 2), (6, 1)])
def test_a_thread_that_gains_nothing_for_now_comes_back_if_its_core_is_free(preemptions, threads):
    """A virtual machine's two cores are at times no faster than one."""
    machine = misled_by_one_slow_step()
    for _ in range(150):
        machine.count.learn(1, 0.02, CoreUse(0.02 * machine.threads, preemptions))
    assert machine.threads == threads


@pytest.mark.parametrize(("pause", "threads"), [(0, 1), (3, 2)])
def test_a_pause_counts_towards_the_next_trial_of_more_threads(pause, threads):
    machine = misled_by_one_slow_step()
    machine.count.rest(pause)
    machine.run(0.3)
    assert machine.threads == threads


def test_a_thread_that_a_chore_took_is_back_as_soon_as_its_core_is_idle():
    machine = misled_by_one_slow_step()
    machine.shows_idle_time = True
    machine.run(0.25)
    assert machine.run(1) > 0.99


@pytest.mark.parametrize("useless_cpus", [0, 5])
def test_threads_are_back_within_a_second_of_a_long_job(useless_cpus):
    machine = Machine(8)
    machine.free, machine.shows_idle_time, machine.useless_cpus = 4, True, useless_cpus
    machine.run(60)
    machine.free = 8
    machine.run(1)
    assert machine.threads == 8


def test_idle_cpus_that_are_of_no_use_cause_only_rare_trials():
    machine = Machine(2)
    machine.free, machine.shows_idle_time, machine.useless_cpus = 1, True, 6
    assert machine.run(60) > 0.98


def test_the_core_that_a_pause_leaves_idle_is_no_sign():
    machine = misled_by_one_slow_step()
    machine.idle += 1
    machine.count.rest(1)
    machine.run(0.3)
    assert machine.threads == 1


def test_the_idle_time_is_the_systems():
    def idle():
        return float(Path("/proc/uptime").read_text().split()[1])

    assert idle() <= idle_seconds() <= idle()


@pytest.mark.parametrize(("preemptions", "threads"), [(1, 2), (6, 1)])
def test_beside_a_busy_thread_a_crowded_window_is_not_waited_out(preemptions, threads):
    machine = Machine(2)
    machine.count.learn(1, 0.012, CoreUse(0.02, preemptions), has_rival=True)
    assert machine.threads == threads


def test_one_disturbed_step_does_not_end_a_window():
    machine = Machine(2)
    machine.count.learn(1, 0.018, CoreUse(0.028, 25))
    machine.run(0.3)
    assert machine.threads == 2


def test_preemptions_that_cost_nothing_cause_only_rare_trials():
    machine = Machine(2)
    machine.noise = 500
    assert machine.run(60) > 0.99


def test_a_quiet_machines_chores_cause_no_trial():
    machine = Machine(2)
    machine.noise = 150
    assert machine.run(60) > 0.9999


def test_as_few_preemptions_count_when_another_process_has_a_core_from_the_start():
    machine = Machine(2)
    machine.free, machine.preemptions_when_crowded = 1, 150
    machine.run(1)
    assert machine.threads == 1
