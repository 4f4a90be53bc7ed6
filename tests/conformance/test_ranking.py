"""Several candidates, standard errors and the figures of each file, on every backend."""

import numpy as np
import oracle
import pytest


def documents(shape, classes, seed=0):
    """Logits, and labels of which a fifth are ignored. Rows of one sequence are about as hard."""
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=shape)
    ease = random.uniform(0, 4, (*shape[:-1], 1, 1))
    logits = random.standard_normal((*shape, classes)) + ease * (np.arange(classes) == labels[..., None])
    return logits.astype("f4"), np.where(random.random(shape) < 0.2, -100, labels)


def assert_equal(found, expected, relative):
    assert found == {
        key: pytest.approx(value, rel=relative) if isinstance(value, float) else value
        for key, value in expected.items()
    }


def noisy(values, size, seed):
    random = np.random.default_rng(seed)
    sizes = size * random.uniform(0.5, 2, (*values.shape[:-2], 1, 1))
    return (values + sizes * random.standard_normal(values.shape)).astype("f4")


@pytest.mark.parametrize(
    ("shape", "unit"),
    [
        ((37,), "row"),
        ((9, 700), "row"),
        ((12, 21), "sequence"),
        ((3, 400, 3), "sequence"),
        ((11, 4500), "sequence"),
    ],
)
def test_the_standard_error_of_a_loss(xent, shape, unit):
    x, labels = documents(shape, 5)
    weights = np.random.default_rng(1).uniform(1, 2, shape)
    result = xent.loss(x, labels, sample_weights=weights, label_smoothing=0.1)
    plain = oracle.loss(x, labels)
    assert result.stderr_unit == unit
    assert result.loss_stderr == pytest.approx(oracle.standard_error(plain.output, plain.live), rel=1e-5)


def test_the_standard_error_with_dense_labels(xent, given):
    x, _ = documents((12, 7), 6)
    soft, weights = oracle.softmax(noisy(x, 1, 1)).astype("f4"), np.arange(84.0).reshape(12, 7) % 3
    expected = oracle.standard_error(oracle.loss(x, soft).output, weights != 0)
    assert xent.loss(given(x), soft, sample_weights=weights).loss_stderr == pytest.approx(expected, rel=1e-5)
    weighted = xent.loss(given(x), soft, sample_weights=weights, class_weights=np.arange(6.0))
    assert weighted.loss_stderr == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(3000,), (15, 200)])
def test_a_small_scatter_about_a_large_mean_does_not_cancel(xent, shape):
    x = np.zeros((*shape, 2), "f4")
    x[..., 1] = 1e6 + np.random.default_rng(0).integers(4, size=shape) / 16
    expected = oracle.standard_error(x[..., 1], np.ones(shape, bool))
    assert xent.loss(x, np.zeros(shape, int)).loss_stderr == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("counting", [9, 10])
def test_only_sequences_with_rows_that_count_make_up_the_ten(xent, counting):
    x, labels = documents((14, 100), 5)
    labels[counting:], other = -100, noisy(x, 0.3, 1)
    result, expected = xent.compare(x, other, labels=labels), oracle.compare(x, other, labels=labels)
    live, gaps = labels >= 0, oracle.loss(other, labels).output - oracle.loss(x, labels).output
    assert result.stderr_unit == ("sequence" if counting == 10 else "row")
    for error, values in [
        (result.kl_stderr, expected.output),
        (result.top1_agreement_stderr, x.argmax(-1) == other.argmax(-1)),
        (result.perplexity_ratio_stderr / result.perplexity_ratio, gaps),
    ]:
        assert error == pytest.approx(oracle.standard_error(values, live), rel=1e-4)


@pytest.mark.parametrize(
    ("case", "sequences"), [("stored", 3), ("heads", 11), ("one head", 3), ("top k", 11)]
)
def test_each_candidate_has_the_figures_of_a_lone_comparison(xent, given, case, sequences):
    reference, labels = documents((sequences, 9), 20)
    candidates = [noisy(reference, size, seed) for seed, size in enumerate([0.5, 0.1, 0.3])]
    options, own = {"labels": labels, "shift": True, "worst": 2}, [{}] * 3
    head = np.random.default_rng(5).standard_normal((33, 20), "f4") / 3
    heads = {}
    if case == "heads":
        heads = {"candidate_head": [noisy(head, 0.02, seed) for seed in range(3)]}
        options["reference_head"], own = head, [{"candidate_head": h} for h in heads["candidate_head"]]
    elif case == "one head":
        options["head"] = head
    elif case == "top k":
        options["reference_indices"] = top = np.argsort(-reference)[..., :4]
        reference = np.take_along_axis(oracle.softmax(reference, log=True), top, -1).astype("f4")
    inputs = [given(each) for each in candidates]
    result = xent.compare(reference, *inputs, **options, **heads)
    alone = [
        xent.compare(reference, each, output=True, **options, **head)
        for each, head in zip(inputs, own, strict=True)
    ]
    best = min(alone, key=lambda each: each.kl_mean)
    live = np.append(labels[:, 1:] >= 0, np.zeros((sequences, 1), bool), 1)
    for entry, lone in zip(result.candidates, alone, strict=True):
        assert entry.pop("difference") == pytest.approx(lone.kl_mean - best.kl_mean, rel=1e-12)
        paired = oracle.standard_error(oracle.exact(lone.output) - best.output, live)
        assert entry.pop("difference_stderr") == pytest.approx(paired, rel=1e-5)
        assert entry.pop("worst") == lone.worst
        figures = {key: value for key, value in vars(lone).items() if key in entry or "kl_" in key}
        assert_equal(entry, figures | {"name": entry["name"]}, 1e-12)
        assert "candidate_perplexity" in entry


@pytest.mark.parametrize("case", ["figures", "dense", "compare"])
def test_each_file_has_the_means_of_a_job_on_it_alone(xent, tmp_path, case):
    lengths = [5, 31, 1, 12]
    for number, length in enumerate(lengths):
        x, labels = documents((length,), 4, number)
        labels[:] = -100 if length == 1 else labels
        soft = oracle.softmax(other := noisy(x, 1, 9)).astype("f4")
        for name, values in {"x": x, "y": labels, "z": other, "soft": soft, "w": 1 + x[:, 0] ** 2}.items():
            np.save(tmp_path / f"{name}{number}.npy", values)

    def run(which, **options):
        x, y, z, soft, w = (tmp_path / f"{name}{which}.npy" for name in ("x", "y", "z", "soft", "w"))
        if case == "compare":
            return xent.compare(x, z, labels=y, **options)
        if case == "dense":
            return xent.loss(x, soft, sample_weights=w, class_weights=[1.0, 2, 3, 4], **options)
        return xent.loss(x, y, sample_weights=w, top_k=2, per_class=True, calibration=True, **options)

    result = run("*", per_file=True)
    assert not result.warnings
    for number, entry in enumerate(result.files):
        alone = vars(run(number))
        assert entry.pop("file") == str(tmp_path / f"x{number}.npy")
        if case == "figures":
            dice = {each["class"]: each["dice"] for each in alone["per_class"]}
            assert entry.pop("dice") == [dice.get(each) for each in range(4)]
        assert_equal(entry, {key: alone[key] for key in entry}, 1e-6)
        assert entry.keys() >= {key for key in alone if key.endswith(("_mean", "perplexity", "accuracy"))}
    assert [entry["rows"] for entry in result.files] == lengths
