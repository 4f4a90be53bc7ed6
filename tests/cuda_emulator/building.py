"""Compiles C++ to shared libraries, which are kept by content in the user's cache folder."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xentcli" / "emulator"


def built(source, *flags, headers=()):
    """The library's path. `headers` are folders of third parties' headers."""
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", *flags]
    path = CACHE / f"{hashlib.sha256(repr((source, command)).encode()).hexdigest()[:24]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        # Test processes want the same kernels at about the same time, and should build each once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            unfinished = path.with_suffix(".part")
            command += [*(f"-I{folder}" for folder in headers), "-xc++", "-", "-o", unfinished]
            subprocess.run(command, input=source, text=True, check=True)
            unfinished.replace(path)
    return str(path)
