"""The documented mathematics in extended precision, and its accuracy bounds. It shares no code with xentcli.

Functions take whole arrays and the Python API's option names:

    expected = oracle.loss(logits, labels, label_smoothing=0.1)
    result = xentcli.loss(logits, labels, label_smoothing=0.1, output=True, backprop=True)
    oracle.assert_loss(result, expected)
    oracle.assert_close(xentcli.softmax(logits, output=True).output, oracle.softmax(logits))
"""

from types import SimpleNamespace

import numpy as np

EXACT = np.longdouble
BFLOAT16 = np.dtype("V2")
FLOATS = {"bfloat16": BFLOAT16} | {name: np.dtype(name) for name in ("float16", "float32", "float64")}
TINY = 1e-30

quietly = np.errstate(all="ignore")


def exact(array):
    array = np.asarray(array)
    if array.dtype.kind == "V":
        array = (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        return array.astype(EXACT)


def _last_place(values, dtype):
    """The spacing of a 16-bit type at each value."""
    digits, least_exponent = (8, -125) if dtype.kind == "V" else (11, -13)
    exponent = np.where(values == 0, least_exponent, np.frexp(values)[1])
    return np.ldexp(EXACT(1), np.maximum(exponent, least_exponent) - digits)


@quietly
def stored(values, dtype):
    """The values rounded once, to nearest even, to a float dtype or its name."""
    dtype = FLOATS[dtype] if isinstance(dtype, str) else np.dtype(dtype)
    values = exact(values)
    if dtype.itemsize > 2:
        return values.astype(dtype)
    unit = _last_place(values, dtype)
    single = (np.rint(values / unit) * unit).astype(np.float32)
    if dtype.kind == "f":
        return single.astype(dtype)
    return (single.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)


def _times(weight, value):
    return np.where(weight == 0, 0, weight * value)


@quietly
def _distribution(logits, axis=-1, temperature=1.0, softcap=None, from_probs=False):
    """Each field has the classes last. The maximum is kept out of the sum, or tiny losses would vanish."""
    x = np.moveaxis(exact(logits), axis, -1)
    x = np.log(x) if from_probs else x
    whole = np.isfinite(x.max(axis=-1, keepdims=True))
    capped = np.where(np.isinf(x), x, softcap * np.tanh(x / softcap)) if softcap else x
    at_top = np.arange(x.shape[-1]) == x.argmax(axis=-1, keepdims=True)
    shift = capped.max(axis=-1, keepdims=True)
    centred = (capped - shift) / temperature
    rest = np.where(whole, np.where(at_top, 0, np.exp(centred)).sum(axis=-1, keepdims=True), np.nan)
    size = np.where(np.isfinite(capped), np.abs(capped), 0).max(axis=-1, keepdims=True) / temperature
    return SimpleNamespace(
        x=x,
        at_top=at_top,
        rest=rest,
        log_p=centred - np.log1p(rest),
        lse=shift / temperature + np.log1p(rest),
        lse_scale=np.maximum(np.abs(shift / temperature), np.log1p(rest)),
        top=np.where(whole[..., 0], x.argmax(axis=-1), -1),
        slope=(1 / np.cosh(x / softcap) ** 2 if softcap else 1) / EXACT(temperature),
        slack=np.maximum(1, size / 10) if softcap or temperature != 1 else np.ones_like(size),
    )


@quietly
def softmax(logits, *, log=False, axis=-1, **transform):
    log_p = np.moveaxis(_distribution(logits, axis, **transform).log_p, -1, axis)
    return log_p if log else np.exp(log_p)


def slack(logits, *, axis=-1, **transform):
    """What temperature and softcap multiply each row's bound by; it broadcasts against the logits."""
    return np.moveaxis(_distribution(logits, axis, **transform).slack, -1, axis)


def argmax(logits, *, axis=-1, **transform):
    return _distribution(logits, axis, **transform).top


@quietly
def top_k(logits, k, *, log=False, axis=-1, **transform):
    """The values and their classes."""
    d = _distribution(logits, axis, **transform)
    order = np.argsort(-d.x, axis=-1, kind="stable")[..., :k]
    values = np.take_along_axis(d.log_p if log else np.exp(d.log_p), order, axis=-1)
    return np.moveaxis(values, -1, axis), np.moveaxis(np.where(d.top[..., None] < 0, -1, order), -1, axis)


def _scored_rows(shape, labels, sample_weights, mask, ignore_index, shift):
    """Each row's sparse label and sample weight, both 0 where it is ignored."""
    weights = np.ones(shape, EXACT) if sample_weights is None else exact(sample_weights)
    unmasked = np.ones(shape, bool) if mask is None else exact(mask) != 0
    labels = np.zeros(shape) if labels is None else exact(labels).reshape(shape)
    if shift:
        labels, weights = np.roll(labels, -1, axis=-1), np.roll(weights, -1, axis=-1)
        unmasked = unmasked & np.roll(unmasked, -1, axis=-1)
        unmasked[..., -1] = False
    live = unmasked & (labels != ignore_index) & (weights != 0)
    return np.where(live, labels, 0).astype(np.int64), np.where(live, weights, 0)


def _mean(values):
    return values.mean() if values.size else EXACT("nan")


@quietly
def standard_error(values, live):
    """Of the mean of the live values: over the sequences along the last axis, if at least 10 count."""
    values, live = np.where(live, np.asarray(values, EXACT), 0), np.atleast_1d(live)
    counts, sums = live.sum(-1).reshape(-1), np.atleast_1d(values).sum(-1).reshape(-1)
    if (groups := np.count_nonzero(counts)) < 10:
        return np.atleast_1d(values)[live].std(ddof=1) / np.sqrt(live.sum()) if live.sum() > 1 else np.nan
    apart = sums - counts * sums.sum() / counts.sum()
    return np.sqrt(groups / (groups - 1) * (apart**2).sum()) / counts.sum()


def _perplexity(d, labels, live):
    return np.exp(_mean(-np.take_along_axis(d.log_p, labels[..., None], axis=-1)[..., 0][live]))


@quietly
def loss(
    logits,
    labels,
    *,
    axis=-1,
    class_weights=None,
    sample_weights=None,
    mask=None,
    ignore_index=-100,
    shift=False,
    label_smoothing=0.0,
    z_loss=0.0,
    reduction="sum",
    **transform,
):
    """`output`, `backprop`, the `*_scale` that their bounds are relative to, and the summary's values."""
    d = _distribution(logits, axis, **transform)
    shape, classes = d.x.shape[:-1], d.x.shape[-1]
    dense = np.ndim(labels) == d.x.ndim and np.shape(labels)[axis] == classes
    if dense:
        y = np.broadcast_to(np.moveaxis(exact(labels), axis, -1), d.x.shape)
        sparse, s = _scored_rows(shape, None, sample_weights, mask, None, shift)
    else:
        sparse, s = _scored_rows(shape, labels, sample_weights, mask, ignore_index, shift)
        y = exact(np.arange(classes) == sparse[..., None])
    live, s = s != 0, s[..., None]
    w = EXACT(1) if class_weights is None else exact(class_weights)
    t = w * ((1 - EXACT(label_smoothing)) * y + EXACT(label_smoothing) / classes)
    weight_sum = _times(s, w * y).sum()

    def per_row(terms, z_term):
        return _times(s, terms.sum(axis=-1, keepdims=True) + z_term)[..., 0]

    terms = _times(t, -d.log_p)
    output = per_row(terms, z_loss * d.lse**2)
    output_scale = np.abs(per_row(np.abs(terms), z_loss * d.lse_scale**2) * d.slack[..., 0])

    # p * (sum(t) + 2 L lse) - t, as the terms that are left once 1 - p is known exactly.
    p = np.exp(d.log_p)
    other_mass = np.where(d.at_top, 0, t).sum(axis=-1, keepdims=True)
    pull = p * np.where(d.at_top, other_mass, t.sum(axis=-1, keepdims=True))
    push = np.where(d.at_top, t * d.rest * p, t)
    divisor = 1 if reduction == "sum" else weight_sum if weight_sum else np.inf
    backprop = _times(s, (pull - push + 2 * z_loss * d.lse * p) * d.slope / divisor)
    soft = (np.count_nonzero(t, axis=-1, keepdims=True) > 1) | bool(z_loss)
    largest = np.maximum(np.maximum(np.abs(t), np.abs(pull)), 2 * z_loss * d.lse_scale * p)
    backprop_scale = np.where(soft, np.abs(_times(s, largest * d.slope / divisor)), np.abs(backprop))

    summary = {
        "rows": live.size,
        "classes": classes,
        "ignored": int((~live).sum()),
        "nonfinite": int((~np.isfinite(output)).sum()),
        "loss_sum": output.sum(),
        "weight_sum": weight_sum,
        "loss_mean": output.sum() / weight_sum if weight_sum else np.nan,
    }
    if not dense:
        summary |= {"perplexity": _perplexity(d, sparse, live), "accuracy": _mean((d.top == sparse)[live])}
    return SimpleNamespace(
        output=output,
        output_scale=output_scale,
        backprop=np.moveaxis(backprop, -1, axis),
        backprop_scale=np.moveaxis(backprop_scale * d.slack, -1, axis),
        labels=sparse,
        predicted=d.top,
        live=live,
        summary=summary,
        **summary,
    )


@quietly
def divergence(name, log_p, log_q, beta=0.5):
    """The `value` of each row; its `gradient` by q's logits; and the `scale` that the latter's bound is of.

    The classes are last. The reference's p need not sum to 1.
    """
    p, q, beta = np.exp(log_p), np.exp(log_q), EXACT(beta)

    def kl(log_a, log_b):
        terms = np.where(log_b == -np.inf, np.inf, np.exp(log_a) * (log_a - log_b))
        return np.where(log_a == -np.inf, 0, terms).sum(axis=-1)

    # With the value, q times its derivative with respect to q.
    if name == "kl":
        value, by_log_q = kl(log_p, log_q), -p
    elif name == "reverse-kl":
        value, by_log_q = kl(log_q, log_p), _times(q, log_q - log_p)
    elif name == "js":
        log_m = np.logaddexp(np.log(beta) + log_p, np.log1p(-beta) + log_q)
        value = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
        by_log_q = _times((1 - beta) * q, log_q - log_m)
    elif name == "tv":
        value, by_log_q = np.abs(p - q).sum(axis=-1) / 2, q * np.sign(q - p) / 2
    else:
        raise ValueError(f"the oracle has no formula for the divergence {name!r}")
    gradient = by_log_q - q * by_log_q.sum(axis=-1, keepdims=True)
    if name == "reverse-kl":
        gradient[np.isinf(value)] = np.nan
    whole = ~np.isnan(p + q).any(axis=-1)
    return SimpleNamespace(
        value=np.where(whole, np.maximum(value, 0), np.nan),
        gradient=np.where(whole[..., None], gradient, np.nan),
        scale=np.maximum(np.abs(by_log_q), q * np.maximum(1, np.abs(by_log_q).sum(axis=-1, keepdims=True))),
    )


@quietly
def compare(
    reference,
    candidate,
    *,
    labels=None,
    classes=None,
    axis=-1,
    mask=None,
    ignore_index=-100,
    shift=False,
    **transform,
):
    """`output` and the summary's values."""
    a, b = (
        _distribution(np.moveaxis(np.asarray(logits), axis, -1)[..., :classes], **transform)
        for logits in (reference, candidate)
    )
    ignored_label = None if labels is None else ignore_index
    sparse, weights = _scored_rows(a.top.shape, labels, None, mask, ignored_label, shift)
    live, whole = weights != 0, (a.top >= 0) & (b.top >= 0)
    output = np.where(live, divergence("kl", a.log_p, b.log_p).value, 0)
    scored = output[live]
    summary = {
        "rows": live.size,
        "classes": a.x.shape[-1],
        "ignored": int((~live).sum()),
        "nonfinite": int((~np.isfinite(output)).sum()),
        "kl_mean": _mean(scored),
        "kl_stderr": standard_error(output, live),
        "kl_max": scored.max() if scored.size else np.nan,
        "top1_agreement": _mean((whole & (a.top == b.top))[live]),
    }
    if labels is not None:
        summary["reference_perplexity"] = _perplexity(a, sparse, live)
        summary["candidate_perplexity"] = _perplexity(b, sparse, live)
    return SimpleNamespace(
        output=output, reference_top=a.top, candidate_top=b.top, live=live, summary=summary, **summary
    )


@quietly
def update(params, given, op, *, scale=None, dtype=None):
    """The result to the bit, in the dtype that it is stored in."""
    params, given = np.asarray(params), np.asarray(given)
    target = params.dtype if dtype is None else FLOATS[dtype]
    if target.kind in "biu":
        given = given.astype(target)
        return given if op == "assign" else params + given if op == "add" else params - given
    dtypes = (params.dtype, given.dtype, target)
    double = any(each.itemsize == (16 if each.kind == "c" else 8) and each.kind in "fc" for each in dtypes)
    real = np.float64 if double else np.float32

    def on_reals(old, new):
        old, new = exact(old).astype(real), exact(new).astype(real)
        step = real(1 if scale is None else scale) * (new - old if op == "lerp" else new)
        result = step if op == "assign" else old - step if op == "sub" else old + step
        same = (old == new) & (np.signbit(old) == np.signbit(new))
        return np.where(same & (op == "lerp"), old, result)

    if target.kind != "c":
        return stored(on_reals(params, given), target)
    given = given if given.dtype.kind == "c" else exact(given)
    result = np.empty(params.shape, target)
    result.real, result.imag = on_reals(params.real, given.real), on_reals(params.imag, given.imag)
    return result


@quietly
def _assert_within(actual, expected, bound, dtype):
    """NaN must meet NaN, and an infinity the value that rounds to it."""
    assert actual.shape == expected.shape, f"shape {actual.shape} in place of {expected.shape}"
    same = (actual == exact(stored(expected, dtype))) | (np.isnan(actual) & np.isnan(expected))
    wrong = ~(same | (np.isfinite(expected) & (np.abs(actual - expected) <= bound)))
    if wrong.any():
        at = tuple(int(i) for i in np.argwhere(wrong)[0])
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} values are out of bounds; at {at}, {actual[at]} in place of "
            f"{expected[at]}, within {np.broadcast_to(bound, wrong.shape)[at]:.3g}"
        )


@quietly
def assert_close(actual, expected, scale=None, *, slack=1):
    """The bound of `actual`'s dtype, relative to `scale` (the expected values) and times `slack`."""
    actual, expected = np.asarray(actual), exact(expected)
    scale = np.abs(expected) if scale is None else scale
    bound = np.maximum((1e-13 if actual.itemsize == 8 else 1e-5) * scale * slack, TINY)
    if actual.itemsize == 2:
        bound = np.maximum(bound, _last_place(expected, actual.dtype))
    _assert_within(exact(actual), expected, bound, actual.dtype)


@quietly
def assert_kl_close(actual, expected, absolute=1e-9):
    actual, expected = np.asarray(actual), exact(expected)
    assert not (exact(actual) < 0).any(), "a divergence is negative"
    bound = 1e-3 * expected + absolute + (_last_place(expected, actual.dtype) if actual.itemsize == 2 else 0)
    _assert_within(exact(actual), expected, bound, actual.dtype)


def assert_same_bits(actual, expected):
    """But for the sign and payload of a NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype.kind, actual.itemsize) == (expected.dtype.kind, expected.itemsize)
    assert actual.shape == expected.shape
    if actual.dtype.kind == "c":
        assert_same_bits(actual.real, expected.real)
        assert_same_bits(actual.imag, expected.imag)
    elif actual.dtype.kind in "fV":
        a, b = exact(actual), exact(expected)
        np.testing.assert_array_equal(a, b)
        np.testing.assert_array_equal(np.signbit(a) & ~np.isnan(a), np.signbit(b) & ~np.isnan(b))
    else:
        np.testing.assert_array_equal(actual, expected)


def _assert_summary(result, summary, tolerances):
    """A value that is not finite may be reported as None."""
    for key, expected in summary.items():
        actual = getattr(result, key)
        if not np.isfinite(expected):
            assert actual is None or not np.isfinite(actual), f"{key} is {actual} in place of {expected}"
            continue
        relative, absolute = tolerances(key, expected) if not isinstance(expected, int) else (0, 0)
        close = actual is not None and abs(actual - expected) <= relative * abs(expected) + absolute
        assert close, f"{key} is {actual} in place of {expected}"


def _perplexity_tolerance(perplexity, relative):
    return relative * max(1, np.log(perplexity)), 0


def _written(result, name):
    actual = getattr(result, name, None)
    assert isinstance(actual, np.ndarray), f"{name} was asked for, but the result has {actual!r}"
    return actual


def assert_loss(result, expected, relative=1e-5, outputs=("output", "backprop")):
    """Checks the summary of `xentcli.loss`, and the outputs that were asked for, which must be arrays."""
    for name in outputs:
        assert_close(_written(result, name), getattr(expected, name), getattr(expected, f"{name}_scale"))
    _assert_summary(
        result,
        expected.summary,
        lambda key, value: (
            _perplexity_tolerance(value, relative) if key == "perplexity" else (relative, TINY)
        ),
    )


def assert_compare(result, expected, outputs=("output",)):
    """The same for `xentcli.compare`; its quantiles are left to the caller."""
    for name in outputs:
        assert_kl_close(_written(result, name), getattr(expected, name))

    def tolerances(key, value):
        if key.endswith("perplexity"):
            return _perplexity_tolerance(value, 1e-5)
        return (1e-3, 1e-9) if key.startswith("kl") else (1e-12, 0)

    _assert_summary(result, expected.summary, tolerances)
