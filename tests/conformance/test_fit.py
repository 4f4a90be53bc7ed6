import numpy as np
import oracle
import pytest
from fitting import assert_at_minimum, problem, sklearn_head


@pytest.mark.parametrize("scale", [1, 1e6])
def test_a_fit_reaches_the_minimum(xent, scale):
    """The large scale needs float64 before its end."""
    features, labels = problem(rows=120, width=5, classes=3)
    mask = np.arange(120) % 7 > 0
    result = xent.fit(features * scale, labels, output=True, mask=mask, classes=4, l2=min(scale, 10))
    head = sklearn_head(features[mask], labels[mask], l2=min(scale, 10) / scale**2)
    kept = {name: part[:3] for name, part in result.output.items()}
    kept["weight"] = kept["weight"].astype(np.float64) * scale
    assert result.converged
    assert_at_minimum(kept, head, features[mask], labels[mask], l2=min(scale, 10) / scale**2)


def test_the_bits_of_a_fit_do_not_depend_on_the_budget(xent, chunked):
    features, labels = problem(rows=40_000, width=3, classes=3)
    stored = chunked(features.astype(np.float16), (5000, 2))
    first, second = (
        xent.fit(stored, labels, output=True, max_passes=4, **budget)
        for budget in ({"threads": 1, "memory": "24MiB"}, {"threads": 3})
    )
    assert first.blocks > 2
    assert (first.objective, first.accuracy) == (second.objective, second.accuracy)
    for name in ("weight", "bias"):
        oracle.assert_same_bits(first.output[name], second.output[name])
