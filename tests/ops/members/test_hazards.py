"""Checkpoints that would come out broken are refused or warned of, and sound ones are not."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import zarr
from stores import forms
from stores.forms import refused, sample

import xentcli

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
ONES, CODES = np.ones((2, 4), np.float32), np.full((2, 4), 127, np.int8)


@pytest.fixture(params=["update", "merge"])
def average(request):
    if request.param == "update":
        return lambda first, second, **options: xentcli.update(first, second, op="lerp", scale=0.5, **options)
    return lambda first, second, **options: xentcli.merge([first, second], **options)


def save(name, members):
    return forms.write_safetensors(f"{name}.safetensors", members)


@pytest.mark.parametrize(
    ("weight", "codes", "scale"),
    [
        ("w", CODES[0, 0, ...], "w_scale"),
        ("w", ONES.astype(ml_dtypes.float8_e4m3fn), "w_scale"),
        ("fc.weight", ONES.astype(ml_dtypes.float8_e4m3fn), "fc.weight_scale_inv"),
        ("fc.qweight", CODES.astype(np.int32), "fc.scales"),
        ("fc.weight_packed", CODES.astype(np.int32), "fc.weight_scale"),
        ("fc.weight", CODES.view(np.uint8), "fc.weight.absmax"),
        ("fc.weight", CODES, "fc.SCB"),
        ("fc.weight._data", CODES, "fc.weight._scale"),
        ("mlp.up_blocks", CODES.view(np.uint8), "mlp.up_scales"),
    ],
)
def test_quantised_weights_are_refused_unless_kept_with_their_scales(average, weight, codes, scale):
    name = save("q", {weight: codes, scale: ONES[0], "norm": ONES})
    for exclude in ([], [weight], [scale]):
        with refused("quantised", f"{weight} (with {scale})"):
            average(name, name, output="out.safetensors", exclude=exclude)
    assert average(name, name, output="out.safetensors", exclude=[weight, scale], strict=True).tensors == 1


def test_quantised_weights_may_be_assigned_but_not_added_or_mixed_into_floats(average):
    name, floats = save("q", {"w": CODES, "w_scale": ONES}), save("f", {"w": ONES, "w_scale": ONES})
    assert xentcli.update(name, name, op="assign", output=True, strict=True).tensors == 2
    with refused("quantised"):
        xentcli.update(name, name, op="add", output=True)
    with refused("q.safetensors holds quantised"):
        average(floats, name, output=True)


def test_integers_are_kept_in_silence_only_where_they_are_no_weights(average):
    buffers = {
        "bn.num_batches_tracked": np.array(7),
        "bn.scale": ONES,
        "position_ids": np.arange(8)[None],
        "attn.bias": CODES.view(np.uint8),
        "step": np.array(3),
        "step_scale": ONES,
    }
    assert len(average(name := save("a", buffers), name, output=True, strict=True).kept) == 4
    (warning,) = average(name := save("b", buffers | {"table": CODES}), name, output=True).warnings
    assert "may be weights but cannot be scaled, kept unchanged: table" in warning
    name = save("c", buffers | {"fc.weight": CODES})
    with refused("quantised", "fc.weight"):
        average(name, name, output=True)


def test_a_tied_head_that_one_input_stores(average):
    tied = save("tied", {"wte.weight": ONES, "norm": ONES})
    untied = save("both", {"wte.weight": ONES, "norm": ONES, "lm_head.weight": ONES})
    for inputs in ((untied, tied), (tied, untied)):
        with refused("tied.safetensors probably has lm_head.weight tied to its embeddings"):
            average(*inputs, output="out.safetensors", strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
def test_nan_in_one_input_is_traced_to_it(average, dtype):
    values = np.ones((300, 1000), ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    good = forms.write_npy("good.npy", values)
    values[[150, 299], 7] = np.nan, -np.nan
    bad = forms.write_npy("bad.npy", values)
    with refused("holds 2 NaNs, the first because bad.npy holds NaN"):
        average(good, bad, output="out.npy", strict=True, memory="3MiB")
    with refused("holds 2 NaNs, the first because bad.npy holds NaN"):
        xentcli.update(good, bad, op="assign", in_place=True, strict=True, memory="3MiB")


def test_the_factors_of_an_adapter(average):
    name = save("lora", {"q.lora_A.weight": ONES, "q.lora_B.weight": ONES.T.copy(), "flora_a": ONES})
    (warning,) = average(name, name, output=True).warnings
    assert "low-rank adapter (" in warning
    assert not average(name, name, output=True, exclude=["*lora_A*", "flora_a"]).warnings
    assert not xentcli.update(name, name, op="sub", scale=0.1, output=True).warnings


def test_weights_in_other_files_of_a_folder(average):
    for name in "ab":
        forms.write_model(name, {"w": ONES, "v": ONES})
        for file in ("training_args.bin", "scheduler.pt", "rng_state_0.pth", "tokenizer.model"):
            Path(name, file).write_text("no weights")
    average("a", "b", output="quiet", strict=True)
    for file in (
        "a/consolidated.safetensors",
        "a/pytorch_model.bin",
        "a/optimizer.pt",
        "b/optimizer.pt",
        "b/ema/model.safetensors",
    ):
        os.makedirs(os.path.dirname(file), exist_ok=True)
        forms.write_safetensors(file, {"w": ONES})
    (warning,) = average("a", "b", output="out").warnings
    for words in (
        "4 other files",
        "a/consolidated.safetensors (a second copy",
        "a/optimizer.pt (optimiser",
        "a/pytorch_model.bin",
        "b/ema/model.safetensors (in a subfolder",
        "stale",
    ):
        assert words in warning
    assert Path("out/pytorch_model.bin").read_bytes() == Path("a/pytorch_model.bin").read_bytes()
    assert "the output lacks them" in average("a", "b", output="out.safetensors").warnings[0]
    average("a", "b", output="meant", exclude=["*.bin", "*.pt", "consolidated.*", "ema/*"], strict=True)
    average("a/w", "b/w", output="w.npy", strict=True)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_zarr_level_without_metadata(average, zarr_format):
    keys = ["top", "layers/0/weight", "layers/1/inner/bias", "lost", "layers/2/lost"]
    marker = ".zgroup" if zarr_format == 2 else "zarr.json"
    for name, value in (("a.zarr", 1), ("b.zarr", 3)):
        forms.write_group(name, dict.fromkeys(keys, ONES * value), zarr_format)
        for level in ("layers", "layers/0", "layers/2"):
            Path(name, level, marker).unlink(missing_ok=True)
    assert average("a.zarr", "b.zarr", output="out.zarr", strict=True).tensors == 5
    for key in keys:
        np.testing.assert_array_equal(zarr.open_group("out.zarr")[key][...], 2 * ONES)
    for name in ("a.zarr", "b.zarr"):
        for key in keys[3:]:
            Path(name, key, marker.replace("group", "array")).unlink()
    np.save("a.zarr/ema.npy", sample((2,)))
    (warning,) = average("a.zarr", "b.zarr", output="other.zarr").warnings
    assert all(f"a.zarr/{path} (" in warning for path in ("ema.npy", "lost", "layers/2/lost"))
