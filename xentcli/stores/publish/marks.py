"""Marks, by which a resumed job tells the output that it wrote from what was there before.

A mark holds nothing that a new mount may change, such as an inode's number: an update that was taken
for unapplied would be applied twice.
"""

import os

from xentcli.stores.io.durable import sync
from xentcli.stores.io.stamps import sample, stamp

SAMPLE = ", sample "
# More than the two seconds to which the coarsest file systems round a time.
DISTINCT_NANOSECONDS = 3 * 10**9


def make_mark(staged: str, path: str, in_place: bool) -> str:
    """For the complete and synced output at `staged`. What is at `path` does not bear it."""
    if os.path.exists(path) and _stamp(staged, in_place) == _stamp(path, in_place):
        status = os.stat(file := _first_file(staged))
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns + DISTINCT_NANOSECONDS))
        sync([file])
    # Times can be lost too, as when a rename is really a copy. New values cannot.
    if in_place and (values := sample(staged)) != sample(path):
        return _stamp(staged, in_place) + SAMPLE + values
    return _stamp(staged, in_place)


def is_intact(staged: str, mark: str, in_place: bool) -> bool:
    """Whether it is the marked output, whole. After an exchange the old content has the staged name."""
    if mark.startswith("inode "):
        return _bears_format_1(staged, mark)
    stamped, _, values = mark.partition(SAMPLE)
    return _stamp(staged, in_place) == stamped and (not values or sample(staged) == values)


def has_arrived(path: str, mark: str, in_place: bool) -> bool:
    """Whether the marked output has been published there, even if it was touched or copied since."""
    if not os.path.exists(path):
        return False
    values = mark.partition(SAMPLE)[2]
    return sample(path) == values if values else is_intact(path, mark, in_place)


def _bears_format_1(path: str, mark: str) -> bool:
    """In a format 1 journal a mark is `inode N`, to which an update in place adds its stamp."""
    inode, _, stamped = mark.partition(", ")
    return stamp(path) == stamped if stamped else inode == f"inode {os.lstat(path).st_ino}"


def _stamp(path: str, in_place: bool) -> str:
    """Writing any other output again does no harm, so there one file stands for a folder."""
    return stamp(path if in_place else _first_file(path))


def _first_file(path: str) -> str:
    if not os.path.isdir(path):
        return path
    return min((entry.path for entry in os.scandir(path) if entry.is_file()), default=path)
