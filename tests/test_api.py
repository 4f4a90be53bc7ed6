import doctest
import inspect
import logging
import os
import re

import ml_dtypes
import numpy as np
import oracle
import pytest

import xentcli
from xentcli.api.calling import with_keywords
from xentcli.ops.table import JOBS
from xentcli.options.common import RunOptions

TERMINAL_OPTIONS = {"json", "quiet"}

random = np.random.default_rng(0)
LOGITS = random.normal(size=(300, 11)).astype(np.float32)
LABELS = random.integers(0, 11, 300)


def test_public_names():
    functions = ["compare", "fit", "loss", "merge", "run", "softmax", "update"]
    assert sorted(xentcli.__all__) == ["XentError", *functions]
    assert all(inspect.getdoc(getattr(xentcli, name)) for name in xentcli.__all__)


def test_examples_in_docstrings():
    for command in JOBS:
        function = getattr(xentcli, command)
        examples = doctest.DocTestParser().get_doctest(function.__doc__, vars(xentcli), command, None, 0)
        outcome = doctest.DocTestRunner().run(examples)
        assert outcome.attempted > 0
        assert outcome.failed == 0


@pytest.mark.parametrize("command", [*JOBS, "run"])
def test_signatures_and_docstrings_follow_the_options(command):
    function = getattr(xentcli, command)
    parameters = inspect.signature(function).parameters
    declared = JOBS.get(command, RunOptions).declared()
    assert parameters.keys() - {"config", "candidates"} == declared.keys() - TERMINAL_OPTIONS
    for name in declared.keys() & parameters.keys() if command in JOBS else ():
        option, default = declared[name], parameters[name].default
        assert option.kind == "argument" or re.search(f"  {name}[=:]", function.__doc__)
        if default not in (None, inspect.Parameter.empty):
            assert option.parse(default) == option.default, name


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("add --shift, or --axis 0", "add shift=True, or axis=0"),
        ("use --memory 64MiB or --dtype float32.", "use memory='64MiB' or dtype='float32'."),
        ("--top-k must be a number; give -o", "top_k must be a number; give output"),
        ("run--shift.npy and --axis.npy, pip --upgrade", "run--shift.npy and --axis.npy, pip --upgrade"),
    ],
)
def test_messages_name_keywords(message, expected):
    assert with_keywords(message) == expected


@pytest.mark.parametrize("given", ["run --axis 3.npy", "run*.npy"])
def test_a_name_that_looks_like_an_option_is_left_alone(tmp_path, given):
    np.save(tmp_path / "run --axis 3.npy", LOGITS)
    os.truncate(tmp_path / "run --axis 3.npy", 200)
    with pytest.raises(xentcli.XentError, match="run --axis 3"):
        xentcli.softmax(tmp_path / given, output=True)


def test_a_result_is_shown_as_a_few_lines_of_figures():
    result = xentcli.loss(LOGITS, LABELS, backprop=True, per_class=True, calibration=True, worst=100)
    text = repr(result)
    assert len(text.splitlines()) <= 6
    for words in (f"loss_mean={result.loss_mean:.7g}", "backprop=<float32 (300, 11)>", "worst=<100 entries>"):
        assert words in text
    assert "None" not in text


def test_warnings_go_to_the_logger_with_keywords(caplog):
    (warning,) = xentcli.softmax(LOGITS * 1e6, output=True, log=True, dtype="float16").warnings
    assert "a wider dtype" in warning
    assert caplog.record_tuples == [("xentcli", logging.WARNING, warning)]


@pytest.mark.parametrize("order", ["C", "F"])
def test_paths_and_arrays_mix(tmp_path, order):
    np.save(tmp_path / "logits.npy", LOGITS)
    buffer = np.empty(LOGITS.shape, np.float32, order)
    result = xentcli.loss(
        tmp_path / "logits.npy", LABELS.tolist(), output=tmp_path / "l.npy", backprop=buffer
    )
    expected = oracle.loss(LOGITS, LABELS)
    assert result.backprop is buffer
    assert result.outputs == {"output": result.output}
    oracle.assert_loss(result, expected, outputs=["backprop"])
    oracle.assert_close(np.load(result.output), expected.output)


def test_strided_swapped_and_bfloat16_arrays():
    for logits in (LOGITS[::-2, ::2], LOGITS.astype(">f4"), LOGITS.astype(ml_dtypes.bfloat16)):
        output = xentcli.softmax(logits, output=True).output
        assert output.dtype == logits.dtype.newbyteorder("=")
        oracle.assert_close(output, oracle.softmax(logits))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backprop": np.empty((300, 11))}, "must be float32 of shape"),
        ({"backprop": np.empty((11, 300), np.float32)}, "must be float32 of shape"),
        ({"backprop": np.broadcast_to(np.float32(0), (300, 11))}, "read-only"),
        ({"backprop": LOGITS}, "shares memory"),
        ({"output": True, "scheduler": "127.0.0.1:1"}, "must be a path"),
        ({"label_smothing": 0.1}, "did you mean label_smoothing"),
        ({"label_smoothing": 2}, "^label_smoothing must be a number from 0 to 1, not 2$"),
        ({"fail_if": ["rows>1", "accuracy<90%"]}, "not accuracy<90%$"),
        ({"mask": {"a": 1}}, "path or an array"),
        ({"fail_if": "accuracy<0.9"}, "accuracy<0.9"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(xentcli.XentError, match=message):
        xentcli.loss(LOGITS, LABELS, **options)


def test_an_array_updated_in_place_is_wholly_old_or_wholly_new():
    params = LOGITS.copy()
    with pytest.raises(xentcli.XentError, match="would overflow"):
        xentcli.update(params, LOGITS * 1e30, op="add", scale=1e30, in_place=True)
    np.testing.assert_array_equal(params, LOGITS)
    assert xentcli.update(params, LOGITS, op="add", in_place=True).output is params
    np.testing.assert_array_equal(params, 2 * LOGITS)
