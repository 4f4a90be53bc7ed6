"""How many cores this process may keep busy."""

import os
import time
from contextlib import suppress
from functools import lru_cache

from xentcli.stores.paths import ancestors

# Where each version of control groups is mounted, by its name in /proc/self/cgroup, and the files
# that hold a quota and its period. Version 2 has the empty name.
QUOTA_FILES = {
    "": ("/sys/fs/cgroup", ["cpu.max"]),
    "cpu": ("/sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
}


def usable_cores(root: str = "") -> int:
    """The cores that the scheduler allows, within the quota of a container, a Slurm job or a systemd unit.

    `root` is the folder that holds `proc` and `sys`, if it is not the system's.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas(root, int(time.monotonic()))])


@lru_cache(maxsize=1)
def _quotas(root: str, second: int) -> list[int]:
    """The quotas of our group and all above it, in cores. `second` caches them: reading them is slow."""
    quotas = []
    for line in _words(f"{root}/proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        for name in QUOTA_FILES.keys() & controllers.split(","):
            mount, files = QUOTA_FILES[name]
            # A container is shown its own group at the top.
            for folder in (group, *ancestors(group), ""):
                words = [word for file in files for word in _words(f"{root}{mount}{folder}/{file}")]
                # Without a quota, version 2 says `max` and version 1 says -1.
                if len(words) == 2 and words[0].isdigit():
                    quotas.append(-(-int(words[0]) // int(words[1])))
    return quotas


def _words(path: str) -> list[str]:
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read()).split()
    return []
