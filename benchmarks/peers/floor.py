"""The least that any job must do: read its inputs once, or write as many bytes and sync them."""

import os
from pathlib import Path

import numpy as np

from peers.streaming import DIRECT_THREADS, THREADS, Chunks, in_threads, scratch, slices
from peers.writing import PAGE, as_bytes, synced_file, write_file

BLOCK_BYTES = 4 << 20
RUN_BYTES = 128 << 20


def files_in(path: str | Path) -> list[Path]:
    return [file for file in (Path(path), *Path(path).rglob("*")) if file.is_file()]


def read_arrays(*arrays: np.ndarray) -> None:
    pieces = [flat[part] for flat in map(as_bytes, arrays) for part in slices(len(flat), BLOCK_BYTES)]
    in_threads(np.max, pieces)


def copy_array(source: np.ndarray, target: np.ndarray) -> None:
    source, target = as_bytes(source), as_bytes(target)
    # Large pieces, for which the C library uses stores that bypass the cache.
    in_threads(lambda part: np.copyto(target[part], source[part]), slices(len(source), 4 * BLOCK_BYTES))


def read(*paths: str | Path) -> None:
    read_arrays(*(np.memmap(file, mode="r") for path in paths for file in files_in(path)))


def stream(*paths: str) -> None:
    """Plain reads, a long run for each thread, which is what the system's read-ahead likes."""

    def work(piece: tuple[Path, int]) -> None:
        buffer = scratch((BLOCK_BYTES,), np.uint8)
        with open(piece[0], "rb", buffering=0) as file:
            file.seek(piece[1])
            for _ in range(RUN_BYTES // BLOCK_BYTES):
                file.readinto(buffer)

    files = [file for path in paths for file in files_in(path)]
    in_threads(work, [(file, at) for file in files for at in range(0, file.stat().st_size, RUN_BYTES)])


def decode(path: str, *others: str) -> None:
    """Not a floor of bytes moved, but what bounds a job on zstd chunks."""
    chunks = Chunks(path)
    in_threads(lambda index: chunks.read_into(scratch(chunks.chunk, chunks.dtype), index, 0), chunks.grid[0])
    read(*others)


def copy_file(source: str, target: str, direct: bool) -> None:
    data, threads = as_bytes(np.memmap(source, mode="r")), DIRECT_THREADS if direct else THREADS
    with synced_file(target, len(data), direct) as write:
        in_threads(
            lambda part: write(data[part], part.start), slices(len(data), BLOCK_BYTES), threads=threads
        )


def copy(source: str, target: str) -> None:
    if Path(source).is_file():
        copy_file(source, target, direct=False)
        return
    files = files_in(source)
    in_threads(lambda file: write_file(target / file.relative_to(source), np.memmap(file, mode="r")), files)
    os.sync()


def copy_direct(source: str, target: str) -> None:
    copy_file(source, target, direct=True)


def halve(source: str, target: str, direct: bool = False) -> None:
    """Reads each file of a folder, and writes half as many bytes."""

    def work(file: Path) -> None:
        written, rest = np.array_split(np.memmap(file, mode="r"), 2)
        rest.max()
        path = target / file.relative_to(source)
        if not direct or len(written) % PAGE:
            return write_file(path, written)
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o666)
        os.write(descriptor, written)
        os.close(descriptor)

    in_threads(work, files_in(source), threads=DIRECT_THREADS if direct else THREADS)
    os.sync()


def halve_direct(source: str, target: str) -> None:
    halve(source, target, direct=True)
