"""Several candidates and --per-file, as a user gives and sees them."""

import json

import numpy as np
import pytest
from conformance.test_ranking import documents, noisy

import xentcli
from xentcli.cli.report import render

LINE = ("compare", "ref.npy", "far.npy", "near.npy", "alike.npy")


@pytest.fixture
def models(folder):
    reference, labels = documents((12, 30), 7)
    noise = {"far": (1, 1), "near": (0.1, 2), "alike": (0.11, 3)}
    arrays = {name: noisy(reference, *how) for name, how in noise.items()}
    for name, values in (arrays | {"ref": reference, "ids": labels, "short": reference[1:]}).items():
        np.save(f"{name}.npy", values)


def test_the_table_has_the_best_first_and_says_which_differences_are_real(xent, models, folder):
    table = xent(*LINE, "--labels", "ids.npy", "--plot", "all.svg").stdout.partition("\n\n")[2].splitlines()
    assert [line.split()[0] for line in table[1:4]] == ["near.npy", "alike.npy", "far.npy"]
    assert [" best " in table[1], " within noise " in table[2], " worse " in table[3]] == [True] * 3
    assert "over sequences" in table[4]
    assert all(name in (folder / "all.svg").read_text() for name in LINE[1:])


def test_a_condition_holds_if_it_does_for_any_candidate(xent, models):
    failed = xent(*LINE, "--fail-if", "kl_mean>0.1", "--fail-if", "rows<5", "--json", status=3)
    assert [each["name"] for each in json.loads(failed.stdout)["candidates"]] == list(LINE[2:])
    assert ["far.npy" in failed.stderr, "near.npy" in failed.stderr] == [True, False]
    xentcli.compare(*LINE[1:], fail_if=["kl_mean>10", "difference>10", "bytes_read<1"])


def test_a_printed_result_has_each_candidate_s_mean(models):
    result = xentcli.compare(*LINE[1:])
    assert f"near.npy: Result(kl_mean={result.candidates[1]['kl_mean']:.7g}, difference=0)" in repr(result)


def test_the_reference_is_read_once(models):
    assert xentcli.compare(*LINE[1:]).bytes_read == 4 * np.load("ref.npy").nbytes


def test_a_config_file_lists_candidates_and_their_heads(models, folder):
    for number in range(2):
        np.save(f"head{number}.npy", np.eye(7, dtype="f4") * (1 + number))
    (folder / "jobs.toml").write_text(
        '[[steps]]\ncommand = "compare"\nreference = "ref.npy"\ncandidate = ["ref.npy", "ref.npy"]\n'
        'candidate_head = ["head1.npy", "head0.npy"]\n'
    )
    (step,) = xentcli.run("jobs.toml").steps
    assert [each["kl_mean"] > 1e-3 for each in step["candidates"]] == [True, False]
    assert render(step).index("with head0.npy") < render(step).index("with head1.npy")


def test_a_list_of_one_is_a_lone_candidate(models):
    assert xentcli.compare("ref.npy", ["far.npy"]).kl_mean == xentcli.compare("ref.npy", "far.npy").kl_mean


def test_a_candidate_without_a_mean_comes_last(models):
    broken = np.load("near.npy")
    broken[3, 4, 0] = -np.inf
    np.save("near.npy", broken)
    result = xentcli.compare(*LINE[1:], plot="all.png")
    assert [each["difference_stderr"] is None for each in result.candidates] == [False, True, False]
    assert result.nonfinite == 1
    assert "near.npy gives probability 0" in result.warnings[0]
    assert " no mean " in render(vars(result)).splitlines()[-2]
    nothing = xentcli.compare(*LINE[1:], mask=np.zeros((12, 30), bool), plot="none.png")
    assert render(vars(nothing)).count(" no mean") == 3


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        (["short.npy"], {}, r"ref.npy has shape \(12, 30, 7\) but short.npy has \(11, 30, 7\)"),
        ([], {"candidate_head": ["a.npy", "b.npy"]}, "2 heads for 3 candidates"),
        ([], {"output": "kl.npy"}, "output is for a lone candidate"),
        ([], {"backprop": True}, "backprop is for a lone candidate"),
        ([], {"write": {"sequence_sum": True}}, "write is for a lone candidate"),
        (["far.npy"] * 62, {}, "65 candidates are more than the limit of 64"),
    ],
)
def test_refusals(models, more, options, message):
    with pytest.raises(xentcli.XentError, match=message):
        xentcli.compare(*LINE[1:], *more, dry_run=True, **options)


def test_the_most_candidates(models):
    result = xentcli.compare("ref.npy", *["far.npy"] * 63, "near.npy")
    assert [each["difference"] > 0 for each in result.candidates] == [True] * 63 + [False]


def test_foreground_dice_weighs_each_case_alike(xent):
    # A large organ that is found, a small one that is half missed, and a case that has none.
    for number, (size, organ, found) in enumerate([(20, 300, 300), (6, 4, 2), (5, 0, 0)]):
        labels, predicted = ((np.arange(size * size) < n).reshape(size, size) for n in (organ, found))
        np.save(f"case{number}.npy", np.array([~predicted, predicted, 0 * predicted], "f4") * 3 - 1)
        np.save(f"truth{number}.npy", labels.astype("u1"))
    result = xentcli.loss("case*.npy", "truth*.npy", axis=0, per_class=True, per_file=True)
    assert [each["dice"][1:] for each in result.files] == [[1, None], [2 / 3, None], [None, None]]
    assert result.foreground_dice == pytest.approx(5 / 6)
    assert result.dice_mean > 0.99
    assert all(text in render(vars(result)) for text in ("mean Dice, pooled", "83.33%", "case1.npy"))
