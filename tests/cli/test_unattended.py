"""What a log and a script get: lines of progress, JSON on failure, and text that is safe to show."""

import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import xentcli
from xentcli.printable import printable

# Many blocks on the slowest backend, so that the job is still going when its first line has been read.
SLOW = "softmax large.npy -o p.npy --backend numpy --threads 1 --memory 1MiB"
LINE = r"softmax: [\d.]+%, [\d.]+ [kM]?B of 400 MB, [\d.]+ [kMG]?B/s, \d+:\d\d:\d\d left\n"
HOSTILE = {"escape code": "a\x1b[2J\nb", "long": "n" * 200_000, "long with spaces": "n " * 100_000}


def test_a_log_gets_plain_lines_and_a_stopped_job_says_how_far_it_got(folder):
    np.lib.format.open_memmap("large.npy", "w+", np.float32, (100_000, 1000))
    command = [sys.executable, "-m", "xentcli", *SLOW.split(), "--json", "--progress-every", "0.02"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        line = next(line for line in job.stderr if "left" in line)
        job.send_signal(signal.SIGTERM)
        last, printed = job.stderr.readlines()[-1], job.stdout.read()
    assert re.fullmatch(LINE, line)
    assert job.returncode == 143
    stopped_at = re.match(r"stopped by SIGTERM at ([\d.]+)% of the job\. .*--resume", last)
    assert float(line.split()[1].rstrip("%,")) <= float(stopped_at[1]) < 100
    assert json.loads(printed) == {"error": last.strip()}


@pytest.mark.parametrize(
    ("options", "speaks"),
    [({}, False), ({"progress_every": 0.01}, True), ({"progress_every": 0.01, "quiet": True}, False)],
)
def test_python_calls_log_progress_only_if_asked(capsys, options, speaks):
    xentcli.softmax(
        np.zeros((2000, 1000)), indices=True, backend="numpy", memory="200kB", threads=1, **options
    )
    assert capsys.readouterr().err.startswith("softmax: ") == speaks


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("loss absent.npy labels.npy --json", 1, "absent.npy does not exist"),
        ("loss logits.npy labels.npy --json --threads 0", 2, "--threads must be"),
        ("loss logits.npy labels.npy logits.npy --json", 2, "put it in quotes"),
        ("run asks_for_json.toml", 1, "step 1: absent.npy"),
    ],
)
def test_json_on_failure(xent, folder, line, status, message):
    step = 'command = "loss", logits = "absent.npy", labels = "labels.npy", json = true'
    (folder / "asks_for_json.toml").write_text(f"steps = [{{{step}}}]")
    done = xent(*line.split(), status=status)
    ((key, error),) = json.loads(done.stdout).items()
    assert key == "error"
    assert message in error
    assert error in done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("line", ["--help", "loss --help", "loss logits.npy labels.npy --json"])
def test_a_full_stdout_is_one_message(folder, line):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "xentcli", *line.split()]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"error: standard output: No space left on device; free some space.*\n", done.stderr)


def is_safe(text):
    return len(text) < 2500 and all(line.isprintable() for line in text.split("\n"))


@pytest.fixture(params=HOSTILE)
def hostile(request, folder):
    """params.safetensors has a member of such a name, which update.safetensors lacks."""
    from safetensors.numpy import save_file

    save_file({"w": np.ones(2), HOSTILE[request.param]: np.ones(2)}, "params.safetensors")
    save_file({"w": np.ones(2)}, "update.safetensors")
    return HOSTILE[request.param]


def test_names_are_escaped_and_cut_in_errors_and_warnings(hostile):
    with pytest.raises(xentcli.XentError) as failure:
        xentcli.softmax("params.safetensors", output=True)
    result = xentcli.update("params.safetensors", "update.safetensors", op="add", output="sum.safetensors")
    for message in (str(failure.value), *result.warnings):
        assert is_safe(message)
        assert "\n" not in message
    assert result.warnings
    assert result.kept == [hostile]


def test_names_are_escaped_and_cut_in_tables(hostile, xent):
    printed = xent("info", "params.safetensors").stdout
    assert is_safe(printed)
    assert printed.count("\n") == 3


@pytest.mark.parametrize("text", ["données/模型 ü.npy", "نیم\u200cسطر", r"C:\new\x.npy", "[red]", "n" * 255])
def test_ordinary_names_are_left_alone(text):
    assert printable(text) == text


def test_a_cut_message_keeps_its_remedy():
    assert printable("n " * 100_000 + "is absent; check the path").endswith("is absent; check the path")
    assert printable("a\x1b\udcff\u202e") == r"a\x1b\udcff\u202e"
