"""Levels of a hierarchy that have no metadata. Some writers make no groups above their arrays."""

import re
from collections.abc import Iterable
from itertools import accumulate

from xentcli.stores.formats.weight_files import holds_weights
from xentcli.stores.formats.zarr.groups import below
from xentcli.stores.formats.zarr.nodes import CHUNK_KEY
from xentcli.stores.paths import ZARR_MARKERS


def _lineage(path: str) -> Iterable[str]:
    return accumulate(path.split("/"), below)


def contents_of_level(files: Iterable[str]) -> tuple[set[str], set[str]]:
    """From the files below such a level: the topmost nodes, and the data that belongs to no node."""
    nodes, data = set(), set()
    for file in files:
        folder, _, name = file.rpartition("/")
        if name in ZARR_MARKERS:
            nodes.add(folder)
        elif holds_weights(file):
            data.add(file)
        elif CHUNK_KEY.fullmatch(name):
            data.add(folder)
    topmost = {path for path in nodes if nodes.intersection(_lineage(path)) == {path}}
    orphans = (path for path in data if nodes.isdisjoint(_lineage(path)))
    return topmost, {re.sub(r"(^|/)c(/[0-9]+)*$", "", path) for path in orphans}
