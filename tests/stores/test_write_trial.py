"""The choice between direct writes and the cache. The files are real, and the clock is the test's."""

import os
import re

import numpy as np
import pytest

from xentcli.dtypes import BYTE
from xentcli.stores.buffers import Buffers
from xentcli.stores.io import writing

SEGMENT = writing.LEAST_DIRECT_SEGMENT + 100


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes segments at those costs in seconds, and says of each whether it was direct or cached."""
    if not hasattr(os, "O_DIRECT") or writing.kind(str(tmp_path)) == "tmpfs":
        pytest.skip("it needs a file system with direct writes")
    now, ways, costs = [0.0], [], {}

    def costing(way, real):
        def write_and_count(*arguments):
            ways.append(way)
            now[0] += costs[way]
            return real(*arguments)

        return write_and_count

    for name, value in {
        "_trials": {},
        "TRIAL_PERIOD": 7,
        "monotonic": lambda: now[0],
        "_write_direct": costing("d", writing._write_direct),
        "_write_cached": costing("c", writing._write_cached),
    }.items():
        monkeypatch.setattr(writing, name, value)

    def write(count, direct, cached, pause=0):
        path, buffers, partial_pages = tmp_path / "out", Buffers(), []
        expected = np.random.default_rng(count).integers(256, size=(count, SEGMENT), dtype=BYTE)
        costs.update(d=direct, c=cached)
        ways.clear()
        now[0] += pause
        with path.open("wb") as file:
            for number, segment in enumerate(expected):
                data = buffers.take("segment", (SEGMENT,), BYTE, number * SEGMENT)
                data[:] = segment
                partial_pages += writing.write_segments(
                    str(path), file.fileno(), [(number * SEGMENT, data)], True, buffers
                )
        writing.write_partial_pages(partial_pages)
        assert path.read_bytes() == expected.tobytes()
        return "".join(ways)

    return write


@pytest.mark.parametrize(("cached", "chosen"), [(0.125, "c"), (0.24, "d"), (0.5, "d")])
def test_the_cache_is_chosen_if_it_is_clearly_faster(write, cached, chosen):
    assert re.fullmatch(f"d{{17}}c{{1,4}}{chosen}{{5,}}", write(26, direct=0.25, cached=cached))


def test_a_short_job_has_no_trial(write):
    assert write(15, direct=0.25, cached=0.125) == 15 * "d"


def test_a_long_job_tries_again(write):
    assert write(40, direct=0.25, cached=0.125) == 17 * "d" + 23 * "c"
    assert write(22, direct=0.25, cached=0.5) == 17 * "d" + "ccddd"


def test_a_pause_does_not_count_against_direct_writes(write):
    assert write(5, direct=0.25, cached=0.5) == 5 * "d"
    assert write(22, direct=0.25, cached=0.5, pause=1) == 17 * "d" + "ccddd"
