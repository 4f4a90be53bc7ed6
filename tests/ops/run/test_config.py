import os

import numpy as np
import pytest

import xentcli
from xentcli.errors import UsageError

LOSS = '[[steps]]\ncommand = "loss"\nlogits = "logits.npy"\nlabels = "labels.npy"\n'
SOFTMAX = '[[steps]]\ncommand = "softmax"\nlogits = "logits.npy"\noutput = "p.npy"\n'
YAML_LOSS = "steps:\n  - command: loss\n    logits: logits.npy\n    labels: labels.npy\n"


def run(folder, text, name="job.toml", **options):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return xentcli.run(folder / name, **options).steps


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("job.toml", LOSS + "z-loss = 1e-4\nignore_index = 3"),
        ("job.TOML", LOSS + 'z_loss = "1e-4"\nignore-index = "3"'),
        ("job.toml", "[defaults]\nz_loss = 1e-4\nignore_index = 1\ntop_k = 2\n" + LOSS + "ignore_index = 3"),
        ("job.yaml", YAML_LOSS + "    z-loss: 1e-4\n    ignore_index: 3\n    shift: no\n    mask: null\n"),
        ("job.yml", "defaults: &all {z_loss: 1e-4}\n" + YAML_LOSS + "    <<: *all\n    ignore_index: 3\n"),
    ],
)
@pytest.mark.parametrize("windows", [False, True])
def test_spellings_mean_the_same(folder, name, text, windows):
    saved = text.replace("\n", "\r\n").encode("utf-8-sig") if windows else text
    expected = xentcli.loss("logits.npy", "labels.npy", z_loss=1e-4, ignore_index=3)
    assert run(folder, saved, name)[0]["loss_mean"] == expected.loss_mean


def test_paths_start_at_the_file_and_may_come_from_windows_or_the_environment(folder, monkeypatch):
    monkeypatch.setenv("NAME", "loss")
    text = "[[steps]]\ncommand = 'loss'\nlogits = '..\\logits.npy'\nlabels = '../labels.npy'\n"
    run(folder, text + "output = 'out\\${NAME}.npy'", "configs/job.toml")
    assert np.load(folder / "configs/out/loss.npy").shape == (50,)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("job.toml", SOFTMAX + LOSS + "temprature = 2", "step 2.*did you mean temperature"),
        ("job.toml", SOFTMAX + LOSS + "name = 'score'\nthreads = 0", r"step 2 \(score\).*threads must be"),
        ("job.toml", SOFTMAX + LOSS + "output = '${XENT_UNSET}/l.npy'", "XENT_UNSET.* is not set"),
        ("job.toml", SOFTMAX + LOSS + "output = true", "output must be a path"),
        ("job.toml", SOFTMAX + LOSS + "z_loss = 1\nz-loss = 2", "given twice"),
        ("job.toml", SOFTMAX + LOSS.replace('"loss"', '"los"'), "did you mean loss"),
        ("job.toml", SOFTMAX + LOSS.replace('labels = "labels.npy"', ""), "needs LABELS"),
        ("job.toml", "[defaults]\nmemroy = 1\n" + SOFTMAX, "defaults.*did you mean memory"),
        ("job.toml", "[defaults]\nfail_if = 'kl_mean>1'\n" + SOFTMAX, "kl_mean"),
        ("job.toml", SOFTMAX.replace("steps", "step"), "did you mean steps"),
        ("job.toml", SOFTMAX + 'indices = "C:\\Users\\x.npy"', "single quotes"),
        ("job.toml", SOFTMAX.encode("utf-16"), "save it as UTF-8"),
        ("job.toml", "", "no list of steps"),
        ("job.toml", "#" * (1 << 21), "limit"),
        ("job.yaml", YAML_LOSS + "    labels: other.npy\n", "given twice"),
        ("job.yaml", YAML_LOSS + "\tshift: true\n", "line 5"),
        ("job.yaml", YAML_LOSS + "    mask: http://me:hunter2@host: x\n", "^(?!.*hunter2).*at line 5"),
        ("job.yaml", "- 1\n", "table"),
        ("job.yaml", YAML_LOSS + "    ? [a]\n    : 1\n", "not a word"),
        ("job.yaml", YAML_LOSS + "    fail-if: [[a]]\n", "holds another"),
        ("job.toml", SOFTMAX + LOSS + "mask = ['a.npy', 1]", "mask must be a path, not a.npy,1$"),
        ("job.json", "{}", r"\.toml"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_faults_are_found_before_the_first_step(folder, name, text, message):
    with pytest.raises(UsageError, match=message):
        run(folder, text, name)
    assert not os.path.exists("p.npy")


def test_given_options_override_the_file(folder):
    steps = run(
        folder, SOFTMAX + "dtype = 'float16'\nbackend = 'cpu'\n" + LOSS, dtype="float64", backend="numpy"
    )
    assert np.load("p.npy").dtype == np.float64
    assert [step["backend"] for step in steps] == ["numpy", "numpy"]


def test_a_shared_condition_applies_to_the_steps_that_have_its_key(folder, xent):
    (folder / "job.toml").write_text(SOFTMAX + LOSS + SOFTMAX.replace("p.npy", "q.npy"))
    done = xent("run", "job.toml", "--fail-if", "loss_mean>0.1", status=3)
    assert "mean loss" in done.stdout
    assert os.path.exists("p.npy")
    assert not os.path.exists("q.npy")


def test_dry_run_accepts_a_step_that_reads_an_earlier_output(folder):
    steps = run(folder, SOFTMAX + LOSS.replace("logits.npy", "p.npy"), dry_run=True)
    assert len(steps) == 2
    assert sorted(os.listdir(folder)) == ["job.toml", "labels.npy", "logits.npy"]
    with pytest.raises(xentcli.XentError, match=r"step 2.*absent\.npy"):
        run(folder, SOFTMAX + LOSS.replace("logits.npy", "absent.npy"), dry_run=True)


def test_a_failed_run_still_warns_of_its_finished_steps(folder, xent):
    np.save("logits.npy", np.full((50, 7), np.nan))
    (folder / "job.toml").write_text(SOFTMAX + LOSS.replace("labels.npy", "absent.npy"))
    warning, error = xent("run", "job.toml", status=1).stderr.splitlines()
    assert "non-finite" in warning
    assert "step 2" in error


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("configs/job.toml", LOSS + "write = {rank = '${NAME}.npy', sequence-sum = 'out\\s.npy'}"),
        ("configs/job.toml", LOSS + "[steps.write]\nrank = 'r.npy'\nsequence_sum = 'out/s.npy'"),
        ("configs/job.toml", LOSS + "write = ['rank=r.npy', 'sequence_sum=out/s.npy']"),
        ("configs/job.toml", "[defaults.write]\nrank = 'r.npy'\nsequence_sum = 'out/s.npy'\n" + LOSS),
        ("configs/job.yaml", YAML_LOSS + "    write:\n      rank: r.npy\n      sequence-sum: out/s.npy\n"),
    ],
    ids=["inline", "table", "as on the command line", "defaults", "yaml"],
)
def test_write_is_a_table_of_paths_from_the_file(folder, monkeypatch, name, text):
    monkeypatch.setenv("NAME", "r")
    (step,) = run(
        folder, text.replace("logits.npy", "../logits.npy").replace("labels.npy", "../labels.npy"), name
    )
    assert np.mean(np.load("configs/r.npy") == 0) == step["accuracy"]
    assert np.load("configs/out/s.npy") == pytest.approx(step["loss_sum"])


def test_defaults_reach_each_step_that_has_the_option(folder):
    np.save("labels.npy", np.arange(50) % 5)
    np.save("other.npy", np.load("logits.npy")[::-1])
    compare = '[[steps]]\ncommand = "compare"\nreference = "logits.npy"\ncandidate = "other.npy"\n'
    defaults = '[defaults]\nclasses = 5\ntop-k = 2\nbackprop = "g.npy"\nreduction = "mean"\n'
    steps = run(folder, defaults + SOFTMAX + LOSS + "backprop = 'own.npy'\n" + compare)
    assert [step["classes"] for step in steps] == [5, 5, 5]
    assert np.load("p.npy").shape == (50, 2)
    assert "top_k_accuracy" in steps[1]
    total = xentcli.compare("logits.npy", "other.npy", classes=5, backprop=True).backprop
    np.testing.assert_allclose(np.load("g.npy"), total / 50, rtol=1e-5, atol=1e-9)


def test_a_null_takes_back_a_default(folder):
    np.save("mask.npy", np.arange(50) < 20)
    bare = YAML_LOSS.removeprefix("steps:\n") + "    mask: null\n    fail-if: null\n"
    steps = run(folder, "defaults: {mask: mask.npy}\n" + YAML_LOSS + bare, "job.yaml", fail_if="rows<1")
    assert [step["ignored"] for step in steps] == [30, 0]


def test_a_backslash_separates_folders_whatever_files_exist(folder):
    np.save("out\\p.npy", [1.0])
    run(folder, SOFTMAX.replace('"p.npy"', "'out\\p.npy'"), overwrite=True)
    assert (np.load("out\\p.npy").shape, np.load("out/p.npy").shape) == ((1,), (50, 7))


def test_the_inputs_of_merge_are_a_list_of_paths_from_the_file(folder):
    step = (
        "command = 'merge', inputs = ['../logits.npy', '../logits*.npy'], weights = [1, 2], output = 'm.npy'"
    )
    run(folder, f"steps = [{{{step}}}]", "configs/job.toml")
    np.testing.assert_array_equal(np.load("configs/m.npy"), 3 * np.load("logits.npy"))
