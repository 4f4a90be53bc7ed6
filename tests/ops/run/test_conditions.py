"""A nightly `xent run --resume` whose `fail-if` holds, and what it does the night after."""

import numpy as np
import pytest

import xentcli
from xentcli.errors import ThresholdError

CHECK = "[[steps]]\ncommand = 'loss'\nlogits = 'logits*.npy'\nlabels = 'labels*.npy'\n"
CHECK += "fail-if = 'accuracy<0.9'\n"
WRITE = "[[steps]]\ncommand = 'softmax'\nlogits = 'logits.npy'\noutput = 'out/p.npy'\n"
UPDATE = "[[steps]]\ncommand = 'update'\nparams = '{0}'\nupdate = '{0}'\nop = 'add'\nin-place = true\n"


def night(folder, text=None, **options):
    if text:
        (folder / "nightly.toml").write_text(text)
    return xentcli.run("nightly.toml", resume=True, overwrite=True, **options).steps


def mend_the_logits():
    np.save("logits.npy", np.eye(7, dtype=np.float32)[np.load("labels.npy")] * 9 - 1)


def add_good_batches():
    np.save("labels2.npy", labels := np.arange(1000) % 7)
    np.save("logits2.npy", np.eye(7, dtype=np.float32)[labels] * 9 - 1)


@pytest.mark.parametrize("change", [mend_the_logits, add_good_batches])
def test_new_inputs_start_a_new_run(folder, change):
    with pytest.raises(ThresholdError):
        night(folder, CHECK + WRITE)
    change()
    steps = night(folder)
    assert steps[0]["accuracy"] > 0.9
    assert [step["blocks_resumed"] for step in steps] == [0, 0]
    assert not list(folder.rglob(".*"))


def test_so_does_an_input_that_a_later_step_would_have_updated(folder):
    with pytest.raises(ThresholdError):
        night(folder, CHECK + UPDATE.format("logits.npy"))
    mend_the_logits()
    assert night(folder)[0]["accuracy"] == 1


def test_but_an_applied_update_is_never_applied_again(folder):
    np.save("params.npy", np.ones(3))
    with pytest.raises(ThresholdError):
        night(folder, UPDATE.format("params.npy") + CHECK + WRITE)
    mend_the_logits()
    with pytest.raises(xentcli.XentError, match=r"cannot resume: .*logits\.npy has changed"):
        night(folder)
    assert np.load("params.npy").tolist() == [2, 2, 2]


def test_a_failed_run_is_not_resumed_past_a_pattern_that_now_matches_more(folder):
    mend_the_logits()
    with pytest.raises(xentcli.XentError, match="step 2"):
        night(folder, CHECK + WRITE.replace("logits.npy", "absent.npy"))
    add_good_batches()
    with pytest.raises(xentcli.XentError, match=r"cannot resume: what .*\* ?\.npy matches has changed"):
        night(folder)


def test_given_conditions_add_to_those_of_the_file(folder):
    with pytest.raises(ThresholdError, match=r"accuracy<0\.9"):
        night(folder, CHECK, fail_if="loss_mean>100")
    mend_the_logits()
    assert night(folder, fail_if="loss_mean>100")[0]["warnings"] == []
    with pytest.raises(ThresholdError, match="loss_mean>0"):
        night(folder, fail_if="loss_mean>0")


def test_a_failed_run_is_started_again_only_if_it_has_updated_nothing(folder):
    np.save("params.npy", np.ones(3))
    failing = WRITE.replace("logits.npy", "absent.npy")
    for text, messages in [
        (WRITE + failing + UPDATE.format("params.npy"), ["step 2", "step 2"]),
        (
            UPDATE.format("params.npy") + failing,
            ["step 2", "add resume=True to finish it, or to start afresh"],
        ),
    ]:
        (folder / "nightly.toml").write_text(text)
        for message in messages:
            with pytest.raises(xentcli.XentError, match=message):
                xentcli.run("nightly.toml", overwrite=True)
    (journal,) = folder.glob(".*.xent-run")
    journal.write_text("{")
    with pytest.raises(xentcli.XentError, match="cannot be read"):
        xentcli.run("nightly.toml", overwrite=True)
    assert np.load("params.npy").tolist() == [2, 2, 2]


def test_a_warning_that_steps_share_is_given_once(folder, caplog):
    np.save("bad.npy", np.full((2, 3), np.nan))
    bad = [WRITE.replace("logits.npy", "bad.npy").replace("p.npy", f"{name}.npy") for name in "qr"]
    steps = night(folder, bad[0] + WRITE + bad[1])
    assert [len(step["warnings"]) for step in steps] == [1, 0, 1]
    assert caplog.messages == [f"step 1, step 3: {steps[0]['warnings'][0]}"]
