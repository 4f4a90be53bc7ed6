"""Seeded random jobs: right by the oracle, and the same bits under any budget."""

import random
import re
import sys
from collections import Counter
from math import prod

import numpy as np
import oracle
import pytest
from stores import forms
from stores.forms import BLOSC, BYTES, ZSTD, sample, sharded, transpose

import xentcli

each_seed = pytest.mark.parametrize("seed", range(24))
# Files as they are opened, while a test listens. Python cannot remove an audit hook.
listeners = []
sys.addaudithook(lambda event, args: event == "open" and [opened.update(args[:1]) for opened in listeners])


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Case(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(self.randrange(2**32))
        rank = self.choice([1, 2, 2, 3, 3, 4])
        self.axis = self.randrange(rank)
        longest = (0, 400, 25, 9)[rank - 1]
        sizes = [self.choice([1, *self.choices(range(2, longest), k=5)]) for _ in range(rank - 1)]
        self.rows, self.classes = tuple(sizes), self.choice([2, 3, 10, 33, 130, self.randint(2, 60)])
        if self.random() < 0.15:
            self.rows, self.classes = tuple(min(3, size) for size in sizes), self.randint(1025, 2000)
        self.shape = (*self.rows[: self.axis], self.classes, *self.rows[self.axis :])

    def floats(self, shape=None):
        shape = self.shape if shape is None else shape
        return sample(shape, self.choice(list(oracle.FLOATS)), self.randrange(2**32))

    def chunks(self, shape):
        """At most some thirty of them."""
        most = (1, 12, 5, 3, 2)[len(shape)]
        return [self.randint(-(-size // most), size + 1) for size in shape]

    def stored(self, name, array):
        kind = self.choice(["memory", "form", "form", "zarr", "zarr", "shards", "parts"])
        if kind == "memory" or not array.ndim:
            return np.asfortranarray(array) if array.ndim and self.random() < 0.5 else array
        if kind == "form":
            return forms.FORMS[self.choice([form for form in forms.FORMS if "zarr" not in form])](name, array)
        if kind == "parts":
            cuts = sorted(self.choices(range(1, len(array) + 1), k=2))
            for number, part in enumerate(np.split(array, cuts)):
                self.stored_as_zarr(f"{name}_{number}.zarr", part, self.chunks(array.shape), False)
            return f"{name}_*.zarr"
        return self.stored_as_zarr(f"{name}.zarr", array, self.chunks(array.shape), kind == "shards")

    def stored_as_zarr(self, name, array, chunks, in_shards):
        order = self.sample(range(array.ndim), array.ndim)
        codecs = self.choice([[BYTES], [BYTES, ZSTD], [transpose(order), BYTES, BLOSC]])
        if in_shards:
            chunks, codecs = [size * self.randint(1, 3) for size in chunks], [sharded(chunks, codecs)]
        return forms.write_v3(name, array, chunks, codecs)

    def some(self, **options):
        return {key: value for key, value in options.items() if self.random() < 0.3}

    def transform(self):
        return {"axis": self.choice([self.axis, self.axis - len(self.shape)])} | self.some(
            temperature=0.7, softcap=8.0
        )

    def run(self, job, *inputs, outputs, **options):
        """Once with room to spare, and once in the least memory that the job asks for."""
        endings = {option: self.choice([".npy", ".zarr", ".zarr"]) for option in outputs}
        options |= self.some(chunks=self.chunks(self.shape), compression="lz4", zarr_format=2)
        options["as_given"] = True
        options["backend"] = self.choice(["cpu", "cpu", "numpy"])

        def attempt(memory, threads):
            names = {option: f"{option}-{memory}{ending}" for option, ending in endings.items()}
            result = job(*inputs, memory=memory, threads=threads, **names, **options)
            vars(result).update({option: forms.read(name) for option, name in names.items()})
            return result

        ample, tight = attempt("512MiB", 1), least_memory(lambda memory: attempt(memory, self.randint(1, 4)))
        for option in outputs:
            assert getattr(ample, option).tobytes() == getattr(tight, option).tobytes()
        for key in vars(ample).keys() & {"loss_sum", "weight_sum", "kl_mean", "missing_chunks", "bytes_read"}:
            assert getattr(tight, key) == (getattr(ample, key) and pytest.approx(getattr(ample, key), 1e-12))
        return tight


def least_memory(attempt, memory="64KiB"):
    """The size that the error names must do."""
    try:
        return attempt(memory)
    except xentcli.XentError as error:
        if not (needed := re.search(r"use memory='(\w+)'", str(error))):
            raise
    return attempt(needed[1])


@each_seed
def test_softmax(seed):
    case = Case(f"softmax {seed}")
    logits, transform, log = case.floats(), case.transform(), case.some(log=True)
    top = case.some(top_k=case.randint(1, min(20, case.classes)))
    options = transform | log | top | case.some(dtype="float32")
    result = case.run(xentcli.softmax, case.stored("x", logits), outputs=["output", "indices"], **options)
    if top:
        values, indices = oracle.top_k(logits, top["top_k"], **transform, **log)
    else:
        values, indices = oracle.softmax(logits, **transform, **log), oracle.argmax(logits, **transform)
    oracle.assert_close(result.output, values, slack=oracle.slack(logits, **transform))
    np.testing.assert_array_equal(result.indices, indices)


@each_seed
def test_loss(seed):
    case = Case(f"loss {seed}")
    logits, numbers = case.floats(), case.numbers
    options = case.transform() | case.some(label_smoothing=0.1, z_loss=1e-3, reduction="mean")
    if case.random() < 0.3:
        shape = [
            size if axis == case.axis else case.choice([1, size, size])
            for axis, size in enumerate(case.shape)
        ]
        labels = oracle.stored(oracle.softmax(sample(shape), axis=case.axis), "float32")
    else:
        labels = np.where(numbers.random(case.rows) < 0.1, -100, numbers.integers(0, case.classes, case.rows))
        labels = labels.astype(case.choice(["i2", "i8", "f4"]))
        options |= case.some(shift=bool(case.rows))
    tensors = case.some(
        mask=np.array(numbers.random(case.rows) < 0.8),
        sample_weights=np.array(numbers.random(case.rows), "f4"),
        class_weights=numbers.random(case.classes).astype("f4"),
    )
    result = case.run(
        xentcli.loss,
        case.stored("x", logits),
        case.stored("y", labels),
        outputs=(outputs := ["output", "backprop"][: case.choice([1, 2, 2])]),
        **options,
        **{key: case.stored(key, array) for key, array in tensors.items()},
    )
    oracle.assert_loss(result, oracle.loss(logits, labels, **options, **tensors), outputs=outputs)


@each_seed
def test_compare(seed):
    case = Case(f"compare {seed}")
    reference, candidate = case.floats(), case.floats()
    options = case.transform() | case.some(shift=bool(case.rows), classes=case.randint(2, case.classes))
    tensors = case.some(
        mask=np.array(case.numbers.random(case.rows) < 0.8),
        labels=np.array(case.numbers.integers(0, 2, case.rows)),
    )
    result = case.run(
        xentcli.compare,
        case.stored("x", reference),
        case.stored("y", candidate),
        outputs=["output"],
        **options,
        **{key: case.stored(key, array) for key, array in tensors.items()},
    )
    oracle.assert_compare(result, oracle.compare(reference, candidate, **options, **tensors))


@each_seed
def test_update(seed):
    case = Case(f"update {seed}")
    params, update, op = case.floats(), case.floats(), case.choice(["assign", "add", "sub", "lerp"])
    options = case.some(scale=-0.3, dtype=case.choice(list(oracle.FLOATS))) | (
        {"scale": 0.3} if op == "lerp" else {}
    )
    inputs = case.stored("x", params), case.stored("y", update)
    result = case.run(xentcli.update, *inputs, outputs=["output"], op=op, **options)
    oracle.assert_same_bits(result.output, oracle.update(params, update, op, **options))


@each_seed
def test_no_chunk_of_logits_is_decoded_more_than_twice(seed):
    case = Case(f"decoding {seed}")
    chunks = case.chunks(case.shape)
    logits = forms.write_v3("x.zarr", case.floats(), chunks, [BYTES, ZSTD])
    other, labels = case.stored("y", case.floats()), case.stored("labels", np.zeros(case.rows, int))
    ending = case.choice([".npy", ".zarr"])
    job, inputs, options = case.choice(
        [
            (xentcli.softmax, [logits], case.some(top_k=2, indices="indices.zarr")),
            (xentcli.loss, [logits, labels], {"backprop": f"backprop{ending}", "reduction": "mean"}),
            (xentcli.loss, [logits, other], {"backprop": f"backprop{ending}", "as_given": True}),
            (xentcli.compare, [logits, other], {}),
        ]
    )
    listeners.append(opened := Counter())
    try:
        least_memory(
            lambda memory: job(*inputs, axis=case.axis, output=f"o{ending}", memory=memory, **options)
        )
    finally:
        listeners.clear()
    counts = [count for path, count in opened.items() if "/x.zarr/c/" in str(path)]
    assert len(counts) == prod(-(-size // step) for size, step in zip(case.shape, chunks, strict=True))
    assert max(counts) <= 2
