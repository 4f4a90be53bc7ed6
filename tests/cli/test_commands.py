import contextlib
import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import oracle
import pytest
import zarr

EVERY_JOB = {"command", "backend", "device", "seconds", "bytes_read", "bytes_written", "blocks"}
EVERY_JOB |= {"blocks_resumed", "missing_chunks", "outputs", "warnings"}
ROWS = {"rows", "classes", "nonfinite"}
LOSS = {"ignored", "loss_sum", "weight_sum", "loss_mean", "perplexity", "accuracy", "worst"}
LOSS |= {"loss_stderr", "stderr_unit"}
COMPARE = {"ignored", "kl_mean", "kl_stderr", "kl_median", "kl_p99", "kl_max", "top1_agreement", "worst"}
COMPARE |= {"kl_p90", "kl_p999", "top1_agreement_stderr", "stderr_unit"}
PERPLEXITIES = {"reference_perplexity", "candidate_perplexity"} | {
    "perplexity_ratio",
    "perplexity_ratio_stderr",
    "delta_p_mean",
    "delta_p_rms",
}


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("softmax logits.npy -o p.npy", ROWS),
        ("loss logits.npy labels.npy", ROWS | LOSS),
        ("compare logits.npy logits.npy --labels labels.npy", ROWS | COMPARE | PERPLEXITIES),
        ("update logits.npy logits.npy --op add -o sum.npy", {"tensors", "elements", "kept"}),
    ],
)
def test_json_has_the_documented_keys_and_a_pipe_hears_nothing_else(xent, line, keys):
    done = xent(*line.split(), "--json")
    assert set(json.loads(done.stdout)) == EVERY_JOB | keys
    assert done.stderr == ""


def test_options_reach_the_job(xent):
    options = "--temperature 2 --label-smoothing 0.1 --ignore-index 3 --axis -1 --reduction mean"
    done = xent("loss", "logits.npy", "labels.npy", "--backprop", "g.npy", "--json", *options.split())
    settings = {"temperature": 2, "label_smoothing": 0.1, "ignore_index": 3, "reduction": "mean"}
    expected = oracle.loss(np.load("logits.npy"), np.load("labels.npy"), **settings)
    oracle.assert_close(np.load("g.npy"), expected.backprop, expected.backprop_scale)
    summary = json.loads(done.stdout)
    assert summary["outputs"] == {"backprop": "g.npy"}
    assert summary["bytes_written"] == 50 * 7 * 4


def test_json_is_strict_about_values_that_are_not_finite(xent):
    np.save("bad.npy", np.full((50, 7), np.nan, np.float32))
    done = xent("loss", "bad.npy", "labels.npy", "--json", "--worst", "1")
    summary = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (summary["loss_mean"], summary["nonfinite"], summary["worst"][0]["loss"]) == (None, 50, None)
    assert done.stderr.startswith("warning: 50 rows")


def test_table_shows_names_as_they_are(xent):
    lines = xent("loss", "logits.npy", "labels.npy", "-o", "[red]/[b].npy", "--worst", "2").stdout
    assert "[red]/[b].npy" in lines
    assert "mean loss" in lines
    assert "worst rows" in lines


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("loss logits.npy", 2, "LABELS"),
        ("loss logits.npy labels.npy --temprature 2", 2, "--temperature"),
        ("loss logits.npy labels.npy --temperature 0", 2, "--temperature must be"),
        ("loss logits.npy labels.npy --memory lots", 2, "--memory must be a size"),
        ("loss logits.npy labels.npy --from-probs --backprop g.npy", 2, "excludes"),
        ("loss logits.npy labels.npy --fail-if los_mean>1", 2, "did you mean loss_mean"),
        ("compare logits.npy logits.npy --head a.npy --head b.npy", 2, "both a.npy and b.npy"),
        ("softmax logits.npy", 2, "-o, --indices or --write"),
        ("update logits.npy logits.npy -o x.npy", 2, "needs --op"),
        ("update logits.npy logits.npy --op lerp -o x.npy", 2, "needs --scale"),
        ("update logits.npy logits.npy --op add", 2, "-o or --in-place"),
        ("loss absent.npy labels.npy", 1, "absent.npy does not exist"),
        ("loss labels.npy logits.npy", 1, "order of the arguments"),
        ("loss logits.npy labels.npy --axis 0 -o new/x.npy", 1, "--axis 1 would fit"),
        ("softmax logits.npy -o labels.npy", 1, "--overwrite"),
        ("softmax logits.npy -o x.npy --memory 100", 1, "use --memory"),
    ],
)
def test_failures_have_their_status_and_leave_nothing(xent, folder, line, status, message):
    done = xent(*line.split(), status=status)
    assert message in done.stderr
    assert done.stdout == ""
    assert status == 2 or done.stderr.count("\n") == 1
    assert sorted(os.listdir(folder)) == ["labels.npy", "logits.npy"]


def test_fail_if_exits_3_after_the_outputs_and_the_summary(xent):
    done = xent(
        "loss", "logits.npy", "labels.npy", "-o", "l.npy", "--json", "--fail-if", "loss_mean>0.5", status=3
    )
    assert json.loads(done.stdout)["loss_mean"] == pytest.approx(np.load("l.npy").mean())
    assert "loss_mean>0.5" in done.stderr
    xent("loss", "logits.npy", "labels.npy", "--fail-if", "loss_mean<0.5", "--fail-if", "rows >= 51")


def test_dry_run_prints_the_plan_and_writes_nothing(xent, folder):
    assert "out/p.zarr" in xent("softmax", "logits.npy", "-o", "out/p.zarr", "--dry-run").stdout
    assert sorted(os.listdir(folder)) == ["labels.npy", "logits.npy"]
    xent("softmax", "logits.npy", "-o", "labels.npy", "--dry-run", status=1)


def test_info(xent):
    tensors = json.loads(xent("info", "logits.npy", "--json").stdout)["tensors"]
    of_zarr = dict.fromkeys(["chunks", "shards", "dimension_names", "fill_value"])
    assert tensors == [{"name": "logits.npy", "shape": [50, 7], "dtype": "float32"} | of_zarr]
    backends = json.loads(xent("info", "--json").stdout)["backends"]
    assert set(backends) == {"cpu", "numpy", "cuda", "sycl"}
    assert backends["numpy"]["available"]
    assert all(backend["detail"] for backend in backends.values())


def test_info_shows_what_zarr_adds(xent):
    layout = {"shape": (8, 6), "chunks": (2, 3), "shards": (4, 6), "dimension_names": ("row", None)}
    zarr.create_array("x.zarr", dtype="float16", fill_value=-np.inf, **layout)
    header, line = (re.split("  +", line) for line in xent("info", "x.zarr").stdout.splitlines())
    assert header == ["tensor", "shape", "dtype", "chunks", "shards", "dimensions", "fill value"]
    assert line == ["x.zarr", "8 x 6", "float16", "2 x 3", "4 x 6", "row, -", "-Infinity"]


def test_a_plain_job_imports_nothing_heavy(folder):
    command = [sys.executable, "-X", "importtime", "-m", "xentcli", "loss", "logits.npy", "labels.npy"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "numpy" in imported
    assert not imported & {
        "click",
        "zarr",
        "numcodecs",
        "rich",
        "yaml",
        "ml_dtypes",
        "matplotlib",
        "dask",
        "fsspec",
    }


@pytest.mark.parametrize("quiet", [False, True])
def test_progress_bar_on_a_terminal(folder, quiet):
    np.save("large.npy", np.zeros((10_000, 1000), np.float16))
    main, terminal = pty.openpty()
    # The bar comes at once, however quick this machine is.
    script = "from xentcli.cli import terminal as t; t.BAR_AFTER_SECONDS = -1; "
    script += "from xentcli.engine import threads as t; t.TICK_SECONDS = 0.005; "
    script += "from xentcli.__main__ import main; main()"
    arguments = ["softmax", "large.npy", "-o", "p.npy", "--backend", "numpy", *["-q"] * quiet]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [sys.executable, "-c", script, *arguments], stderr=terminal, env=environment
    ) as job:
        os.close(terminal)
        shown = b""
        with open(main, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while data := screen.read(4096):
                shown += data
    assert job.returncode == 0
    assert shown == b"" if quiet else all(part in shown for part in (b"softmax", b"%", b"B/s", b"0:00:"))


def test_closed_streams_do_not_fail_a_finished_update(folder):
    before = np.load("logits.npy")
    line = '"$0" -m xentcli update logits.npy logits.npy --op add --in-place >&- 2>&-'
    subprocess.run(["sh", "-c", line, sys.executable], check=True)
    np.testing.assert_array_equal(np.load("logits.npy"), 2 * before)


def test_info_describes_a_pattern_whose_parts_do_not_join(xent):
    tensors = json.loads(xent("info", "l*.npy", "--json").stdout)["tensors"]
    assert [tensor["name"] for tensor in tensors] == ["labels.npy", "logits.npy"]
