"""Running a page of the docs as written, against what it shows."""

import re
import shlex
from pathlib import Path

from command import xent

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
DECIMAL = re.compile(r"-?\d+\.(\d+)(e[-+]\d+)?")


def pages(with_models):
    """Those that need transformers, or those that do not."""
    found = [
        ROOT / "docs" / "python.md",
        ROOT / "docs" / "fit.md",
        *sorted((ROOT / "docs" / "recipes").glob("[!R]*.md")),
    ]
    return [page for page in found if ("from transformers" in page.read_text()) == with_models]


def without_decimals(line):
    return " ".join(DECIMAL.sub("#", line).split())


def assert_shows(printed, shown, tolerance):
    """The last digits may differ between processors. A line `...` stands for any lines."""
    lines = [line for line in printed.splitlines() if line and not line.startswith("time  ")]
    wanted = [line for line in shown.splitlines() if line]
    if "..." in wanted:
        at = wanted.index("...")
        lines[at : len(lines) - len(wanted[at + 1 :])] = ["..."]
    assert list(map(without_decimals, lines)) == list(map(without_decimals, wanted)), printed
    for found, number in zip(*(DECIMAL.finditer("\n".join(text)) for text in (lines, wanted)), strict=True):
        last_place = float(f"1{number[2] or ''}") / 10 ** len(number[1])
        bound = max(tolerance * abs(float(number[0])), 1.001 * last_place)
        assert abs(float(found[0]) - float(number[0])) <= bound, f"{number[0]} is shown, but:\n{printed}"


def run_page(page, folder, monkeypatch, capsys, tolerance=2e-3):
    (folder / "sample_data").symlink_to(ROOT / "sample_data")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    variables, checked = {}, 0
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(text, variables)
        elif language == "text":
            assert_shows(capsys.readouterr().out, text, tolerance)
            checked += 1
        elif language == "console":
            for session in text.replace("\\\n", "").split("$ xent ")[1:]:
                line, _, shown = session.partition("\n")
                done = xent(*shlex.split(line))
                assert_shows(done.stderr + done.stdout, shown, tolerance)
                checked += 1
    assert checked
