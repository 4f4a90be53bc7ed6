"""--head-backprop and --head-bias-backprop. Factors are multiples of 1/8, so the logits are exact."""

import numpy as np
import oracle
import pytest
from conformance import samples
from conformance.samples import on_one_instruction_set
from conformance.test_heads import CLASSES, FEATURES, assert_gradient, eighths, product

from xentcli.backends.products.device import DeviceMultiplier
from xentcli.backends.products.host import HostMultiplier
from xentcli.ops.passes import head_classes, head_gradient, head_sums

pytestmark = on_one_instruction_set
BOTH = {"head_backprop": True, "head_bias_backprop": True}
ROWS = (2, 11)


@pytest.fixture
def take(monkeypatch):
    """Chooses how the gradient is summed, in slabs of 4 rows and stretches of 8."""
    made = DeviceMultiplier.__init__

    def with_short_slabs(self, *arguments):
        made(self, *arguments)
        self.summed_rows = 4

    monkeypatch.setattr(DeviceMultiplier, "__init__", with_short_slabs)
    monkeypatch.setattr(HostMultiplier, "summed_rows", 4)
    monkeypatch.setattr(head_sums, "MOST_SLAB_ROWS", 4)
    monkeypatch.setattr(head_classes, "STRETCH_ROWS", 8)

    def take(way):
        if way != "small":
            monkeypatch.setattr(head_gradient, "MOST_SMALL_ELEMENTS", 0)
        if way == "by classes":
            planned = head_classes.ClassPass.__init__

            def too_large(self, *arguments):
                planned(self, *arguments)
                self.class_bytes = 1 << 30

            monkeypatch.setattr(head_classes.ClassPass, "__init__", too_large)

    return take


def assert_sums(result, hidden, of_logits, scale, transposed=False):
    """Each value is within 1e-4 of the sum of its terms' sizes."""
    states = oracle.exact(hidden).reshape(-1, hidden.shape[-1])
    of_logits, scale = (each.reshape(len(states), -1) for each in (of_logits, np.abs(scale)))
    weight = result.head_backprop.T if transposed else result.head_backprop
    oracle.assert_close(weight, of_logits.T @ states, scale.T @ np.abs(states), slack=10)
    oracle.assert_close(result.head_bias_backprop, of_logits.sum(axis=0), scale.sum(axis=0), slack=10)


def in_every_way(take, run):
    """The results of a small head's way and of a large one's, whose two forms must agree to the bit."""
    small, shared, by_classes = [take(way) or run() for way in ("small", "shared", "by classes")]
    for name in BOTH:
        oracle.assert_same_bits(getattr(shared, name), getattr(by_classes, name))
    return small, shared


@pytest.mark.parametrize("kind", ["sparse", "dense", "transposed bfloat16", "float64"])
def test_loss(xent, take, kind):
    dtype = kind.split()[-1] if "float" in kind else "float32"
    hidden, head = eighths((*ROWS, FEATURES), dtype), eighths((CLASSES, FEATURES), dtype)
    bias, labels = eighths((CLASSES,), dtype), samples.labels((*ROWS, CLASSES))
    # The last slab of the first sequence has no row that counts.
    options = {"reduction": "mean", "mask": np.arange(22).reshape(ROWS) % 13 < 8, "temperature": 2.0}
    if kind == "dense":
        labels = np.random.default_rng(0).dirichlet(np.ones(CLASSES), ROWS)
        options |= {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 9.0}
    transposed = "transposed" in kind
    given = {"head": head.T.copy() if transposed else head, "head_bias": bias, "backprop": True, **BOTH}
    expected = oracle.loss(product(hidden, head, bias), labels, **options)
    for result in in_every_way(take, lambda: xent.loss(hidden, labels, threads=3, **given, **options)):
        assert result.head_backprop.dtype == ("float64" if kind == "float64" else "float32")
        assert_sums(result, hidden, expected.backprop, expected.backprop_scale, transposed)
        assert result.loss_mean == pytest.approx(float(expected.loss_mean), rel=1e-5)
        assert_gradient(result.backprop, hidden, head, expected.backprop, expected.backprop_scale)


@pytest.mark.parametrize("reference", ["stored", "through the same head", "top k"])
def test_compare_differentiates_the_candidates_use_alone(xent, take, chunked, reference):
    hidden, head = eighths((*ROWS, FEATURES)), eighths((CLASSES, FEATURES))
    teacher = eighths((*ROWS, FEATURES), seed=1)
    logits = product(teacher, head)
    p, q = oracle.softmax(logits), oracle.softmax(product(hidden, head))
    options = {"candidate_head": head}
    if reference == "stored":
        teacher = chunked(logits.astype(np.float32), (1, 5, CLASSES))
    elif reference == "top k":
        teacher, classes = oracle.top_k(logits, 3, log=True)
        teacher, options["reference_indices"] = teacher.astype(np.float64), classes
        is_listed = (np.arange(CLASSES) == classes[..., None]).any(axis=-2)
        tails = [np.where(is_listed, 0, each).sum(axis=-1, keepdims=True) for each in (p, q)]
        p = np.where(is_listed, p, q * tails[0] / tails[1])
    else:
        options = {"head": head}
    for result in in_every_way(take, lambda: xent.compare(teacher, hidden, **options, **BOTH)):
        assert_sums(result, hidden, q - p, np.maximum(p, q))


def test_classes_that_are_cut_off_get_zeros(xent, take):
    hidden, head, labels = eighths((5, FEATURES)), eighths((CLASSES, FEATURES)), np.arange(5)
    expected = oracle.loss(product(hidden, head[:7]), labels)
    of_logits, scale = (
        np.pad(a, ((0, 0), (0, CLASSES - 7))) for a in (expected.backprop, expected.backprop_scale)
    )
    for result in in_every_way(take, lambda: xent.loss(hidden, labels, head=head, classes=7, **BOTH)):
        assert_sums(result, hidden, of_logits, scale)
        assert not result.head_backprop[7:].any() and not result.head_bias_backprop[7:].any()
