import numpy as np
import oracle
import pytest
from backends.cpu.calls import run

from xentcli.backends.numpy import NumpyBackend


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="this platform has no extended precision")
def test_float64_does_not_drift_over_thousands_of_tiles():
    x = np.stack([np.linspace(0, rise, 5000) for rise in (0, 0.01, 1, 30)])[..., None]
    x[0, 0] = 0.3
    y = np.full_like(x, 1 / 5000)
    found, expected = run(NumpyBackend(), "loss", x, y, tile=1, emit_tile=0), oracle.loss(x, y, axis=1)
    oracle.assert_close(found.values, expected.output, expected.output_scale)
    oracle.assert_close(found.output, expected.backprop, expected.backprop_scale)
