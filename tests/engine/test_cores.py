"""CPU quotas, read from copies of the files that Linux shows under each arrangement of control groups."""

import os

import pytest

from xentcli.engine.threads import usable_cores


def v1(folder, quota):
    return {f"cpu/{folder}cpu.cfs_{name}_us": n for name, n in (("quota", quota), ("period", 100000))}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "5000 100000"}, 1),
        ("0::/a", {"ab/cpu.max": "100000 100000"}, 64),
        ("5:cpuset:/\n4:cpu,cpuacct:/job", v1("", -1) | v1("job/", 600000), 6),
        ("4:cpu,cpuacct:/docker/1f\n0::/", v1("", 200000), 2),
        ("4:cpu,cpuacct:/", v1("", -1), 64),
        ("", {}, 64),
    ],
)
def test_the_least_quota_above_the_process_counts(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    everything = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    everything |= {"proc/self/cgroup": groups}
    for name, text in everything.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert usable_cores(str(tmp_path)) == cores
