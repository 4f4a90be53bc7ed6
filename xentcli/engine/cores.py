"""How many cores this process may keep busy."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from xentcli.stores.paths import ancestors, contains


def usable_cores(root: str = "") -> int:
    """Those that the scheduler allows, within the quota of a container, a Slurm job or a systemd unit.

    `root` is the folder that holds `proc` and `sys`, if it is not the system's.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _least_quota(root, int(time.monotonic())) or cores)


@lru_cache(maxsize=1)
def _least_quota(root: str, second: int) -> int | None:
    """Read once a second at most, since that takes as long as all the rest of a small Python call."""
    quotas = []
    with suppress(OSError, ValueError):
        for group, version in _control_groups(root):
            quotas.append(_quota(group, version))
    return min(filter(None, quotas), default=None)


def _control_groups(root: str) -> Iterator[tuple[str, int]]:
    """The folder and version of each group whose quota binds us: our own, and all above it."""
    lines = (line.split(":", 2) for line in _read(f"{root}/proc/self/cgroup").splitlines())
    # Version 2 lists no controllers, so its key is the empty name.
    own = {name: path for _, controllers, path in lines for name in controllers.split(",")}
    for line in _read(f"{root}/proc/self/mountinfo").splitlines():
        mount, _, described = line.partition(" - ")
        system, *_, settings = described.split()
        version = 2 if system == "cgroup2" else int(system == "cgroup" and "cpu" in settings.split(","))
        if version and (path := own.get("cpu" if version == 1 else "")):
            # A container is often shown only its own part of the tree.
            shown, point = (field.rstrip("/") for field in mount.split()[3:5])
            below = path.rstrip("/").removeprefix(shown) if contains(shown, path) else ""
            yield from ((root + point + part, version) for part in {below, *ancestors(below), ""})


def _quota(group: str, version: int) -> int | None:
    """In cores, rounded up. Without one, version 2 says `max` and version 1 says -1."""
    files = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    try:
        quota, period = (int(word) for file in files for word in _read(f"{group}/{file}").split())
    except (OSError, ValueError):
        return None
    return -(-quota // period) if quota > 0 else None


def _read(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())
