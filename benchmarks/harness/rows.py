"""The rows of `make bench`: every function in benchmarks/ops/ or benchmarks/stores/ under `@row(NAME)`."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from harness.builds import THIS_BUILD, Build
from harness.files import Input, Scale
from harness.job import Job
from harness.processes import ROOT
from harness.race import Race

FOLDERS = ("ops", "stores")


@dataclass(frozen=True)
class Bench:
    """What a row is given to set up its race."""

    scale: Scale
    # An empty folder for outputs.
    out: Path
    # The installed peers that were asked for.
    peers: tuple[str, ...] = ()
    # The xent that is timed. Under --against a row is set up once for each build.
    build: Build = THIS_BUILD

    def inputs(self, *wanted: Input) -> tuple[Path, ...]:
        return tuple(locate(self.scale) for locate in wanted)


Row = Callable[[Bench], Race]
_rows: dict[str, Row] = {}


def row(name: str) -> Callable[[Row], Row]:
    def register(set_up: Row) -> Row:
        if _rows.setdefault(name, set_up) is not set_up:
            raise ValueError(f"two rows are called {name}")
        return set_up

    return register


def all_rows() -> dict[str, Row]:
    for folder in FOLDERS:
        for file in sorted((ROOT / "benchmarks" / folder).glob("*.py")):
            import_module(f"{folder}.{file.stem}")
    return _rows


def job_of(name: str, scale: Scale, out: Path) -> Job:
    job = all_rows()[name](Bench(scale, out)).job
    if job is None:
        raise ValueError(f"the row {name} is not one command")
    return job
