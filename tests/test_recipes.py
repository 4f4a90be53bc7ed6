"""The pages that need no download run as written, and print what they show."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [
    "python.md",
    "recipes/calibration.md",
    "recipes/check-a-kernel.md",
    "recipes/class-first-volume.md",
    "recipes/wrong-labels.md",
]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
DECIMAL = re.compile(r"-?\d+\.\d+(?:e[-+]\d+)?")


def without_decimals(line):
    return " ".join(DECIMAL.sub("#", line).split())


def assert_shows(printed, shown):
    """The last digits may differ between processors. A line `...` stands for any lines."""
    lines = [line for line in printed.splitlines() if line and not line.startswith("time  ")]
    wanted = [line for line in shown.splitlines() if line]
    if "..." in wanted:
        at = wanted.index("...")
        lines[at : len(lines) - len(wanted[at + 1 :])] = ["..."]
    assert list(map(without_decimals, lines)) == list(map(without_decimals, wanted))
    numbers = ([float(found) for found in DECIMAL.findall("\n".join(text))] for text in (lines, wanted))
    assert next(numbers) == pytest.approx(next(numbers), rel=2e-3)


@pytest.mark.parametrize("page", PAGES)
def test_page_runs(page, tmp_path, monkeypatch, capsys):
    (tmp_path / "sample_data").symlink_to(ROOT / "sample_data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    variables, checked = {}, 0
    for language, text in BLOCK.findall((ROOT / "docs" / page).read_text()):
        if language == "python":
            exec(text, variables)
        elif language == "text":
            assert_shows(capsys.readouterr().out, text)
            checked += 1
        elif language == "console":
            for session in text.replace("\\\n", "").split("$ xent ")[1:]:
                line, _, shown = session.partition("\n")
                command = [sys.executable, "-m", "xentcli", *shlex.split(line)]
                done = subprocess.run(command, capture_output=True, text=True, check=True)
                assert_shows(done.stderr + done.stdout, shown)
                checked += 1
    assert checked
