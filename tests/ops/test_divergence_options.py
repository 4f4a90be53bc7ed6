"""What goes with --divergence, and what does not."""

import numpy as np
import pytest

import xentcli
from xentcli.cli.report import render

P, Q = np.log(np.float32([[0.5, 0.25, 0.25]])), np.log(np.float32([[0.125, 0.25, 0.625]]))
TOP_K = {"reference_indices": np.array([[0, 1, 2]])}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 0.3}, "beta needs divergence='js'"),
        ({"divergence": "js", "beta": 1}, "always 0 at beta=1"),
        ({"divergence": "tv", "tail": "renormalise"} | TOP_K, "for divergence='kl' alone"),
        ({"divergence": "tv", "temperature": 2} | TOP_K, "drop temperature"),
        ({"divergence": "reverse-kl", "fail_if": "kl_mean>1"}, "kl_mean needs divergence='kl'"),
        ({"fail_if": "reverse_kl_p99>1"}, "reverse_kl_p99 needs divergence='reverse-kl'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(xentcli.XentError, match=message):
        xentcli.compare(P, Q, **options)


def test_the_table_and_the_plot_of_several_candidates(tmp_path):
    result = xentcli.compare(P, Q, P, divergence="tv", plot=tmp_path / "tv.svg")
    assert [each["tv_mean"] for each in result.candidates] == pytest.approx([0.375, 0])
    assert "mean TV" in render(vars(result))
    assert "TV divergence" in (tmp_path / "tv.svg").read_text()


def test_an_infinite_reverse_kl_is_put_down_to_the_reference():
    result = xentcli.compare(np.float32([[0, 1, -np.inf]]), Q, divergence="reverse-kl")
    assert "the reference gives probability 0 to a class that the candidate does not" in result.warnings[0]
