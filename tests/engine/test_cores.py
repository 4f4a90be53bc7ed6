"""CPU quotas, read from copies of the files that Linux shows under each arrangement of control groups."""

import os

import pytest

from xentcli.engine.cores import usable_cores

V2 = "30 25 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "35 25 0:31 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "36 25 0:32 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset"


def v1(folder, quota):
    return {f"cpu,cpuacct/{folder}cpu.cfs_{name}_us": n for name, n in (("quota", quota), ("period", 100000))}


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "cores"),
    [
        ("0::/", [V2.format("/")], {"cpu.max": "250000 100000"}, 3),
        ("0::/", [V2.format("/")], {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", [V2.format("/")], {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("0::/a/b", [V2.format("/")], {"a/cpu.max": "400000 100000", "a/b/cpu.max": "5000 100000"}, 1),
        ("0::/a", [V2.format("/")], {"ab/cpu.max": "100000 100000"}, 64),
        ("5:cpuset:/\n4:cpu,cpuacct:/job", [CPUSET, V1.format("/")], v1("", -1) | v1("job/", 600000), 6),
        ("4:cpu,cpuacct:/docker/1f\n0::/", [V1.format("/docker/1f")], v1("", 200000), 2),
        ("4:cpu,cpuacct:/", [V1.format("/")], v1("", -1), 64),
        ("", [], {}, 64),
    ],
)
def test_the_least_quota_above_the_process_counts(tmp_path, monkeypatch, groups, mounts, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    everything = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    everything |= {"proc/self/cgroup": groups, "proc/self/mountinfo": "\n".join(mounts)}
    for name, text in everything.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert usable_cores(str(tmp_path)) == cores
