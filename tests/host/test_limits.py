import os

import pytest

from llamakv.host import usable_cores
from llamakv.host.cores import linux_cores
from llamakv.host.memory import room_in_groups

V1 = "sys/fs/cgroup/cpu,cpuacct"


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "150000 100000"}, 1),
        ("0::/", {"sys/fs/cgroup/cpu.max": "20000 100000"}, 1),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        (
            "0::/pod/app",
            {
                "sys/fs/cgroup/pod/cpu.max": "400000 100000",
                "sys/fs/cgroup/pod/app/cpu.max": "800000 100000",
            },
            4,
        ),
        (
            "4:cpu,cpuacct:/docker/abc",
            {f"{V1}/cpu.cfs_quota_us": "300000", f"{V1}/cpu.cfs_period_us": "100000"},
            3,
        ),
        (
            "4:cpu,cpuacct:/",
            {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100000"},
            64,
        ),
    ],
)
def test_the_tightest_quota_limits_the_cores(tmp_path, cgroup, files, cores):
    root = machine(tmp_path, {"proc/self/cgroup": cgroup, **files})
    assert linux_cores(set(range(64)), root) == cores


def test_hyperthreads_count_once_and_only_within_the_affinity_mask(tmp_path):
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    root = machine(tmp_path, {topology.format(n): f"{n % 4},{n % 4 + 4}" for n in range(8)})
    assert linux_cores(set(range(8)), root) == 4
    assert linux_cores({0, 4, 1}, root) == 2


@pytest.mark.parametrize(
    ("cgroup", "folder", "limit", "held"),
    [
        ("0::/", "", "memory.max", "anon"),
        ("0::/slurm/job/step", "slurm/job", "memory.max", "anon"),
        ("5:memory:/docker/abc", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_groups_other_processes_count_against_its_limit(tmp_path, cgroup, folder, limit, held):
    folder = f"sys/fs/cgroup/{folder}"
    files = {"proc/self/cgroup": cgroup, f"{folder}/memory.stat": f"file 5\n{held} 700\nanon_thp 1"}
    assert list(room_in_groups(machine(tmp_path, {**files, f"{folder}/{limit}": "1000"}))) == [300]
    assert list(room_in_groups(machine(tmp_path, {f"{folder}/{limit}": "max"}))) == []


def test_this_machine_has_a_plausible_count():
    assert 1 <= usable_cores() <= os.cpu_count()
