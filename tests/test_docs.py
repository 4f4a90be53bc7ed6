"""The manual agrees with the program, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from xentcli.backends.schema import DIVERGENCES
from xentcli.cli.commands import build
from xentcli.ops.table import JOBS, fail_if_keys

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = (ROOT / "docs" / "commands.md").read_text()
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]+")
DIVERGENCE_PREFIX = f"^({'|'.join(each.key for each in DIVERGENCES.values())})_"


def help_of(command):
    return CliRunner().invoke(build(), [command, "--help"]).output


@pytest.mark.parametrize("command", ["softmax", "loss", "fit", "update", "merge", "compare", "run"])
def test_manual_lists_exactly_the_options_in_the_help(command):
    documented = set()
    for section in MANUAL.split("\n## "):
        title, *lines = section.splitlines()
        if title == command or (title.startswith("Options") and (command in title or "every job" in title)):
            documented |= {
                flag for line in lines if line[:1] == "|" for flag in FLAG.findall(line.split(" | ")[0])
            }
    listed = re.findall(r"^  (?:-\w, )?(--[a-z0-9-]+)", help_of(command), re.MULTILINE)
    assert documented == set(listed) - {"--help"}


def test_help_is_grouped_with_the_everyday_options_first():
    headings = re.findall(r"^(\w[^:\n]*):\n  (?:-\w, )?(--[a-z-]+)", help_of("loss"), re.MULTILINE)
    assert headings[:2] == [("Main options", "--output"), ("Which rows count", "--shift")]
    assert "--head" in help_of("loss").partition("Main options")[0]


def test_manual_lists_the_summary_keys():
    # The manual says once that the other divergences' keys are the KL's, renamed.
    keys = {re.sub(DIVERGENCE_PREFIX, "kl_", key) for command in JOBS for key in fail_if_keys(command)}
    assert keys <= set(re.findall(r"`(\w+)`", MANUAL))


@pytest.mark.parametrize("command", build().commands)
def test_help_has_an_example_that_parses(command):
    examples = re.findall(r"^ +xent (.*)", help_of(command).split("Example:")[1], re.MULTILINE)
    assert examples
    for name, *arguments in map(shlex.split, examples):
        assert name == command
        build().commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
