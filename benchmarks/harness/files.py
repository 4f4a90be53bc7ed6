"""Inputs that are made when first needed, folders for outputs, and the page cache."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path

from harness.processes import ROOT
from peers import floor

DATA = ROOT / "benchmarks" / "data"
SMALL_DIVISOR = 64


@dataclass(frozen=True)
class Scale:
    """Whether inputs have their real size, or the tiny one of --small."""

    small: bool

    @property
    def folder(self) -> Path:
        return DATA / "small" if self.small else DATA

    def of(self, count: int) -> int:
        return max(1, count // SMALL_DIVISOR) if self.small else count


Input = Callable[[Scale], Path]


def stored(name: str) -> Callable[[Callable[[Path, Scale], object]], Input]:
    """Turns `write(path, scale)` into a function of the scale that gives the file or folder `name`.

    It is written on first use, and kept in benchmarks/data/.
    """

    def decorate(write: Callable[[Path, Scale], object]) -> Input:
        @wraps(write)
        def locate(scale: Scale) -> Path:
            path = scale.folder / name
            if not path.exists():
                print(f"writing {path}", file=sys.stderr)
                scale.folder.mkdir(parents=True, exist_ok=True)
                # An interrupted run must not leave a file that the next one takes for finished.
                with scratch_folder() as staging:
                    write(staging / name, scale)
                    (staging / name).rename(path)
            return path

        return locate

    return decorate


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Beside the data, since the system's temporary folder may be in memory."""
    DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=DATA) as folder:
        yield Path(folder)


def files_of(*paths: Path) -> list[Path]:
    return [file for path in paths for file in (path, *sorted(path.rglob("*"))) if file.is_file()]


def evict(*paths: Path) -> None:
    """Drop the files from the page cache, which keeps dirty pages unless they are synced first."""
    for path in files_of(*paths):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(*paths: Path) -> None:
    """Bring the files into the page cache, which a virtual machine may trim at any time."""
    floor.read(*paths)


def empty(folder: Path) -> None:
    """Remove a run's outputs, and let the disk settle so that the next run does not pay for them."""
    if any(folder.iterdir()):
        shutil.rmtree(folder)
        folder.mkdir()
        os.sync()
