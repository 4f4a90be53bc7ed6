"""The search for a temperature, on exact derivatives; and its refusals."""

import numpy as np
import pytest

import xentcli
from xentcli.ops.passes.temperature import Probe, find_zero

LOGITS = {
    "normal": lambda random, shape: 3 * random.normal(size=shape),
    "one margin": lambda random, shape: 5.0 * np.eye(shape[1])[random.integers(shape[1], size=shape[0])],
    "mixed scales": lambda random, shape: (
        random.normal(size=shape) * 10 ** random.uniform(-2, 2, (shape[0], 1))
    ),
    "heavy tails": lambda random, shape: random.standard_cauchy(shape),
}


@pytest.mark.parametrize("kind", LOGITS)
@pytest.mark.parametrize("classes", [2, 10, 200])
def test_nine_passes_settle_it_at_any_scale(kind, classes):
    random = np.random.default_rng(classes)
    unscaled = LOGITS[kind](random, (500, classes))
    labels = (unscaled + random.gumbel(size=unscaled.shape)).argmax(1)
    for scale in (0.003, 0.1, 1, 30, 400):
        z, probes = scale * (unscaled - unscaled.max(1, keepdims=True)), []

        def probe(inverse, z=z, probes=probes):
            p = np.exp(inverse * z)
            p /= p.sum(1, keepdims=True)
            mean = (p * z).sum(1, keepdims=True)
            probes.append(inverse)
            return Probe(inverse, mean.sum() - z[range(500), labels].sum(), (p * (z - mean) ** 2).sum())

        def without_a_pass(inverse, probe=probe):
            yield from ()
            return probe(inverse)

        with pytest.raises(StopIteration) as end:
            next(find_zero(without_a_pass, "logits"))
        found = end.value.value
        assert len(probes) <= 9
        assert probe(found * 0.999).slope < 0 < probe(found * 1.001).slope


@pytest.mark.parametrize(
    ("logits", "labels", "reason"),
    [
        ([[2.0, 0.0], [0.0, 1.0]], [0, 1], "every prediction is right"),
        ([[2.0, 0.0], [0.0, 1.0]], [1, 0], "no better than a guess"),
        ([[2.0, 0.0], [0.0, 1.0]], [-100, -100], "does not depend on it"),
        ([[2.0, np.nan], [0.0, 1.0]], [0, 0], "not finite"),
    ],
)
def test_no_minimum(tmp_path, logits, labels, reason):
    with pytest.raises(xentcli.XentError, match=f"no temperature from 0.001 to 1000 fits.*{reason}"):
        xentcli.loss(logits, labels, fit_temperature=True, output=tmp_path / "loss.npy")
    assert not list(tmp_path.iterdir())
