import numpy as np
import oracle
from conformance.samples import on_one_instruction_set
from fitting import assert_at_minimum, problem, sklearn_head

pytestmark = on_one_instruction_set


def test_a_fit_reaches_the_minimum(xent):
    """Features of this scale need float64 before the end. One class has no rows."""
    (features, labels), mask, scale = problem(rows=120, width=5, classes=3), np.arange(120) % 7 > 0, 2.0**20
    result = xent.fit(features * scale, labels, output=True, mask=mask, classes=4)
    head = {"weight": result.output["weight"][:3] * scale, "bias": result.output["bias"][:3]}
    rows = features[mask], labels[mask], scale**-2
    assert result.converged
    assert_at_minimum(head, sklearn_head(*rows), *rows)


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
