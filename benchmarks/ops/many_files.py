"""`xent loss` on a pattern of many files, against the same rows in one."""

from pathlib import Path

import numpy as np
from harness.checks import check_mean, load, stored_mean_loss
from harness.files import Scale, stored, warm
from harness.job import Job
from harness.on_disk import by_xent
from harness.race import XENT, Race
from harness.rows import Bench, row
from inputs import hidden_states, language_model
from inputs.synthetic import normal
from ops.heads import exact_losses

ONE_FILE = "one file"
DOCUMENTS, SMALL_FILES, SMALL_ROWS, SMALL_WIDTH, CLASSES = 200, 10_000, 200, 64, 1000
PARTS, PART_ROWS, PARTS_IN_LARGE = 600, 16_384, 30


def write_ragged(folder: Path, values: np.ndarray, labels: np.ndarray, count: int) -> None:
    """The rows as x.npy and y.npy, and again as so many batches of one, of lengths from 1 to 3."""
    lengths = np.random.default_rng(0).uniform(1, 3, count).cumsum()
    cuts = (lengths[:-1] / lengths[-1] * len(labels)).astype(int)
    folder.mkdir()
    for name, array in {"x": values, "y": labels}.items():
        np.save(folder / f"{name}.npy", array)
        for number, part in enumerate(np.split(array, cuts)):
            np.save(folder / f"{name}_{number}.npy", part[None])


@stored("documents")
def documents(folder: Path, scale: Scale) -> None:
    write_ragged(
        folder, load(hidden_states.hidden(scale)), load(language_model.labels(scale)), scale.of(DOCUMENTS)
    )


@stored("small_files")
def small_files(folder: Path, scale: Scale) -> None:
    """The first features of the real states, over and over, and of the first classes."""
    states, count = load(hidden_states.hidden(scale))[:, :SMALL_WIDTH], scale.of(SMALL_FILES)
    rows = np.arange(count * SMALL_ROWS) % len(states)
    write_ragged(folder, states[rows], load(language_model.labels(scale))[rows] % CLASSES, count)
    np.save(folder / "head.npy", load(hidden_states.head(scale))[:CLASSES, :SMALL_WIDTH])


@stored("parts")
def parts(folder: Path, scale: Scale) -> None:
    """Links, since 39 GB would not stay in the page cache: to one part, and to one file of many parts."""
    rows = scale.of(PART_ROWS)
    arrays = {
        "x": normal((rows, CLASSES), 3, seed=0),
        "y": np.random.default_rng(1).integers(CLASSES, size=rows),
    }
    folder.mkdir()
    for name, array in arrays.items():
        for prefix, copies in (("", 1), ("large_", PARTS_IN_LARGE)):
            np.save(first := folder / f"{prefix}{name}_0.npy", np.concatenate([array] * copies))
            for number in range(1, PARTS // copies):
                (folder / f"{prefix}{name}_{number}.npy").hardlink_to(first)


def race(bench: Bench, job: Job, name: str, other: Job, files: list[Path]) -> Race:
    def prepare() -> None:
        # A few at a time, as each mapping holds a descriptor.
        for first in range(0, len(files), 100):
            warm(*files[first : first + 100])

    contenders = {XENT: by_xent(job, python=bench.build.python), name: by_xent(other)}
    return Race(job.title, contenders, ((name,),), prepare)


def against_one_file(bench: Bench, title: str, folder: Path, head: Path) -> Race:
    def check(job: Job, summary: dict) -> None:
        check_mean(summary["loss_mean"], exact_losses(folder / "x.npy", head, folder / "y.npy").mean())

    many, one = (
        Job(title, "loss", (folder / f"x{part}.npy", folder / f"y{part}.npy"), check, options={"head": head})
        for part in ("_*", "")
    )
    return race(bench, many, ONE_FILE, one, [head, *folder.iterdir()])


@row("files-documents")
def ragged(bench: Bench) -> Race:
    return against_one_file(
        bench, "hidden states as 200 ragged files", *bench.inputs(documents, hidden_states.head)
    )


@row("files-small")
def small(bench: Bench) -> Race:
    folder = small_files(bench.scale)
    return against_one_file(
        bench, "10,000 files of about 200 x 64, 1000 classes", folder, folder / "head.npy"
    )


@row("files-logits")
def logits(bench: Bench) -> Race:
    folder = parts(bench.scale)

    def check(job: Job, summary: dict) -> None:
        assert summary["rows"] == PARTS * bench.scale.of(PART_ROWS)
        check_mean(summary["loss_mean"], stored_mean_loss(folder / "x_0.npy", folder / "y_0.npy"))

    many, few = (
        Job(
            "logits as 600 files of 65 MB",
            "loss",
            (folder / f"{prefix}x_*.npy", folder / f"{prefix}y_*.npy"),
            check,
        )
        for prefix in ("", "large_")
    )
    return race(bench, many, "20 files of 2 GB", few, list(folder.glob("*_0.npy")))
