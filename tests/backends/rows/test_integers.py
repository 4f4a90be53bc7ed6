"""Integer labels, probabilities and classes, which the kernels convert themselves."""

import numpy as np
import oracle
import pytest
from backends.rows.protocol_calls import CUTS, ROWS, Cut, random_logits, run

from xentcli.backends.schema import INTEGER_TYPES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_probabilities_as_bytes_and_classes_as_small_integers(kernels, dtype):
    for cut in CUTS:
        x, weights = random_logits(cut, dtype=dtype), np.minimum(np.arange(ROWS) % 7, 1.0)
        small = np.dtype("uint8" if cut.classes < 256 else "uint16")
        found = run(
            kernels, cut, "none", x, columns={"predicted": small}, output="uint8", given={"weights": weights}
        )
        levels = np.nan_to_num(255 * oracle.softmax(x)) * weights[:, None]
        assert (np.abs(found.output - levels) <= 0.5 + 255e-6).all()
        top = np.where(weights, oracle.argmax(x), -1)
        np.testing.assert_array_equal(found.predicted, np.where(top < 0, np.iinfo(small).max, top))
        assert found.totals.ignored == (weights == 0).sum()


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_unsigned_probabilities_are_taken_over_their_sum(kernels, dtype):
    for cut in CUTS:
        counts = np.random.default_rng(cut).integers(0, np.iinfo(dtype).max, (ROWS, cut.classes), dtype, True)
        counts[3], counts[4, 1:] = 0, 0
        found = run(kernels, cut, "none", counts, columns=["predicted"], output="float32", from_probs=True)
        oracle.assert_close(found.output, oracle.exact(counts) / counts.sum(axis=1, keepdims=True))
        np.testing.assert_array_equal(
            found.predicted, np.where(counts.any(axis=1), counts.argmax(axis=1), -1)
        )
        assert (found.totals.nonfinite, found.totals.improper) == (1, (counts.sum(axis=1) > 1).sum())


def test_stored_probabilities_that_miss_a_sum_of_one_are_counted(kernels):
    for cut in CUTS:
        p = np.random.default_rng(cut).dirichlet(np.ones(cut.classes), (2, ROWS)).astype("float32")
        p[0, :3] *= 1.06
        p[1, 2:7] *= 0.94
        p[:, 8] *= 1.04  # within the tolerance
        totals = run(kernels, cut, "reference", *p, from_probs=True, temperature=2.0).totals
        assert (totals.improper, totals.reference_improper) == (3, 5)


@pytest.mark.parametrize("real", ["float32", "float64"])
@pytest.mark.parametrize("dtype", INTEGER_TYPES)
def test_labels_of_every_type_and_those_that_are_no_class(kernels, dtype, real):
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    # Among them are those whose low bits are a class, or an ignored label.
    odd = [
        n for n in (least, most, 10, -1, -100, 156, 2**32 + 1, 2**32 - 100, 2**64 - 100) if least <= n <= most
    ]
    values = odd + [n % 10 for n in range(ROWS - len(odd))]
    x = np.random.default_rng(0).standard_normal((ROWS, 10)).astype(real)
    for ignored in (-100, most, 3, None):
        given = {"labels": np.array(values, dtype)}
        found = run(kernels, Cut(10), "sparse", x, columns=["value"], given=given, ignore_index=ignored)
        live = np.array([0 <= n < 10 and n != ignored for n in values])
        oracle.assert_close(
            found.value, oracle.loss(x, np.where(live, given["labels"] % 10, 0), mask=live).output
        )
        assert found.totals.ignored == (~live).sum()
        assert found.totals.stray_labels == sum(not 0 <= n < 10 and n != ignored for n in values)
