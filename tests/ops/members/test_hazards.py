"""Checkpoints that would come out broken are refused, and sound ones are not."""

import json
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
    name = save("b", buffers | {"table": CODES})
    with refused("may be weights but cannot be scaled: table"):
        average(name, name, output="out.safetensors")
    assert "table" in average(name, name, output=True, exclude="table", strict=True).kept
    name = save("c", buffers | {"fc.weight": CODES})
    with refused("quantised", "fc.weight"):
        average(name, name, output=True)


def test_a_tied_head_that_one_input_stores(average):
    tied = save("tied", {"wte.weight": ONES, "norm": ONES})
    untied = save("both", {"wte.weight": ONES, "norm": ONES, "lm_head.weight": ONES})
    for inputs in ((untied, tied), (tied, untied)):
        with refused("tied.safetensors probably has lm_head.weight tied to its embeddings"):
            average(*inputs, output="out.safetensors")
    with refused("stale copy"):
        average(untied, tied, output="out.safetensors", exclude="lm_head.weight")
    average(tied, untied, output=True, exclude="lm_head.weight", strict=True)
    average(untied, tied, output=True, exclude=["lm_head.weight", "wte.weight"], strict=True)
    frozen = save("frozen", {"wte.weight": ONES, "norm": ONES, "lm_head.weight": 2 * ONES})
    average(frozen, tied, output=True, exclude="lm_head.weight", strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
def test_nan_may_stay_but_not_replace_a_value(average, dtype):
    values = np.ones((300, 1000), ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    values[0, 0] = np.nan
    good = forms.write_npy("good.npy", values)
    values[[150, 299], 7] = np.nan, -np.nan
    bad = forms.write_npy("bad.npy", values)
    with refused("lost to NaN, the first because bad.npy holds NaN"):
        average(good, bad, output="out.npy", memory="3MiB")
    for op in ("assign", "add"):
        with refused("lost to NaN, the first because bad.npy holds NaN"):
            xentcli.update(good, bad, op=op, in_place=True, memory="3MiB")
    assert "3 NaNs where there were" in average(bad, bad, output=True).warnings[0]
    assert "3 NaNs" in average(good, bad, output=True, as_given=True).warnings[0]
    assert "3 NaNs" in xentcli.update(bad, good, op="add", output=True).warnings[0]
    with refused("bad.npy holds NaN"):
        xentcli.merge([bad, good], output="out.npy")


def test_an_array_in_place_stays_whole_after_a_refusal():
    for old, update in ((np.float16([1, 6e4]), np.float16([1, 6e4])), (np.int8([1, 100]), np.int8([1, 100]))):
        with refused(f"1 finite value would overflow {old.dtype} in params"):
            xentcli.update(params := old.copy(), update, op="add", in_place=True)
        np.testing.assert_array_equal(params, old)


def test_adapters(average):
    name = save("lora", {"q.lora_A.weight": ONES, "q.lora_B.weight": ONES.T.copy(), "flora_a": ONES})
    with refused("low-rank adapter ("):
        average(name, name, output="out.safetensors")
    average(name, name, output=True, exclude=["*lora_A*", "flora_a"], strict=True)
    xentcli.update(name, name, op="sub", scale=0.1, output=True, strict=True)
    base = save("base", {"q.weight": ONES, "flora_a": ONES})
    for exclude in ([], ["*.lora_*"]):
        with refused("lora.safetensors is an adapter"):
            xentcli.update(base, name, op="add", output="out.safetensors", exclude=exclude)


def test_a_job_that_combines_nothing(average):
    name = save("a", {"w": ONES, "step": np.array(3)})
    with refused("nothing would be combined"):
        average(name, name, output="out.safetensors", exclude="w")


def models(**files):
    """Folders a and b, with the two contents of each file."""
    for number, name in enumerate("ab"):
        forms.write_model(name, {"classifier.weight": ONES, "v": ONES[0]})
        for file, contents in files.items():
            os.makedirs(os.path.dirname(f"{name}/{file}"), exist_ok=True)
            content = contents[number]
            Path(name, file).write_text(content if isinstance(content, str) else json.dumps(content))


def test_weights_in_other_files_are_left_out(average):
    others = ("training_args.bin", "scheduler.pt", "rng_state_0.pth", "tokenizer.model")
    models(**dict.fromkeys(others, ("no weights",) * 2))
    average("a", "b", output="plain", strict=True)
    files = [
        "a/pytorch_model.bin",
        "a/pytorch_model.bin.index.json",
        "a/optimizer.pt",
        "b/ema/model.safetensors",
    ]
    files += ["a/model.fp16.safetensors", "a/model.safetensors.index.fp16.json"]
    for file in files:
        os.makedirs(os.path.dirname(file), exist_ok=True)
        forms.write_safetensors(file, {"w": ONES})
    (warning,) = average("a", "b", output="out").warnings
    assert all(words in warning for words in ("left out", *files))
    assert sorted(os.listdir("out")) == sorted(os.listdir("plain"))
    average("a", "b", output="kept", exclude="*.pt")
    assert Path("kept/optimizer.pt").read_bytes() == Path("a/optimizer.pt").read_bytes()
    average("a/v", "b/v", output="v.npy", strict=True)


def test_in_place_deletes_no_file_and_leaves_no_stale_copy():
    models(**dict.fromkeys(("optimizer.pt", ".git/lfs/old.bin", ".env"), ("mine", "theirs")))
    os.makedirs("a/.git/refs/tags")
    before = sorted(Path("a").rglob("*"))
    (warning,) = xentcli.update("a", "b", op="add", in_place=True).warnings
    assert "left as they are: a/optimizer.pt;" in warning
    assert sorted(Path("a").rglob("*")) == before
    assert Path("a/.git/lfs/old.bin").read_text() == "mine"
    Path("a/pytorch_model.bin").write_text("old")
    with refused("old weights in a/pytorch_model.bin"):
        xentcli.update("a", "b", op="add", in_place=True)


def test_a_part_of_the_model_in_another_format(average):
    models(**{"modules.json": [[{"path": "dense"}]] * 2, "dense/pytorch_model.bin": ("1", "2")})
    with refused("a/dense/pytorch_model.bin holds a part of the model"):
        average("a", "b", output="out")
    average("a", "b", output="out", exclude="dense/*", strict=True)
    assert Path("out/dense/pytorch_model.bin").read_text() == "1"


@pytest.mark.parametrize("name", ["a", "a.zarr"])
def test_hidden_files_stay_behind_and_copies_keep_their_mode(average, name):
    (forms.write_model if name == "a" else forms.write_group)(name, {"w": ONES, "v": ONES})
    modes = {"notes.txt": 0o600, "run.sh": 0o755, "logs/kept": 0o400}
    for file in (*modes, ".env", ".git/config", "logs/.token"):
        os.makedirs(os.path.dirname(f"{name}/{file}"), exist_ok=True)
        Path(name, file).touch(modes.get(file, 0o600))
    average(name, name, output=(out := name.replace("a", "out", 1)), strict=True)
    assert not list(Path(out).rglob(".*"))
    assert {file: Path(out, file).stat().st_mode & 0o777 for file in modes} == modes
    # The input's file of that name would not take its place.
    Path(out, ".env").write_text("mine")
    with refused("other files, such as .env"):
        average(name, name, output=out, overwrite=True)


V4 = {"transformers_version": "4.44.0", "torch_dtype": "float32", "rope_theta": 10000.0, "rope_scaling": None}
V5 = {"transformers_version": "5.0.0", "rope_parameters": {"rope_theta": 10000, "rope_type": "default"}}
LABELS = {"id2label": {"0": "no", "1": "yes"}}
TOKENS = {
    "added_tokens": [{"id": 2, "content": "<a>"}],
    "model": {"vocab": {"é": 0, "b": 1}, "merges": ["é b"]},
}


@pytest.mark.parametrize(
    ("file", "first", "second", "key"),
    [
        ("config.json", LABELS, {"id2label": {"0": "yes", "1": "no"}}, 'id2label.0 is "no" in a/config.json'),
        ("config.json", {"hidden_act": "gelu"}, {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", V4 | {"rope_theta": 5e5}, V5, "rope_theta"),
        ("config.json", V4 | {"rope_scaling": {"type": "linear", "factor": 2}}, V5, "rope_type"),
        (
            "config.json",
            V4 | {"text_config": {"rms_norm_eps": 1e-3}},
            V4 | {"text_config": {}},
            "rms_norm_eps",
        ),
        ("adapter_config.json", {"lora_alpha": 8}, {"lora_alpha": 16}, "lora_alpha"),
        ("vocab.json", {"x": 0, "y": 1}, {"y": 0, "x": 1}, "token 0"),
        ("vocab.txt", "x\ny", "x\nz", "token 1"),
        ("tokenizer.json", TOKENS, TOKENS | {"added_tokens": [{"id": 2, "content": "<b>"}]}, "token 2"),
    ],
)
def test_other_files_that_give_the_weights_different_meanings(average, file, first, second, key):
    models(**{file: (first, second)})
    with refused(key, f"b/{file}"):
        average("a", "b", output="out")
    average("a", "b", output="out", as_given=True)


def test_one_run_saved_by_two_versions(average):
    old = V4 | {"_name_or_path": "x", "use_cache": True, "dropout": 0.1, "head_dim": None, "gone": 1}
    new = V5 | {"_name_or_path": "y", "use_cache": False, "dropout": 0, "head_dim": 4, "dtype": "bfloat16"}
    old |= {"id2label": {"0": "LABEL_0", "1": "LABEL_1"}, "limit": [0, np.inf], "tie_word_embeddings": False}
    new |= LABELS | {"limit": [0, {"__float__": "Infinity"}], "tie_word_embeddings": True}
    tokens = TOKENS | {"added_tokens": [], "model": {"vocab": {"é": 0, "b": 1}, "merges": [["é", "b"]]}}
    generation = ({"temperature": 1}, {"temperature": 2})
    files = {"config.json": (old, new), "generation_config.json": generation}
    models(**files, **{"tokenizer.json": (TOKENS, json.dumps(tokens, ensure_ascii=False, indent=2))})
    average("a", "b", output="out", strict=True)


def test_the_names_of_classes_count_only_with_their_classifier(average):
    models(**{"config.json": (LABELS, {"id2label": {"0": "cat", "1": "dog"}})})
    average("a", "b", output="out", exclude="classifier.*", strict=True)


def test_axes_and_coordinates(average):
    def dataset(name, names, x):
        group = zarr.open_group(name)
        group.create_array("t", data=np.eye(2), dimension_names=names)
        group.create_array("x", data=np.array(x), dimension_names=["x"])
        return name

    first = dataset("a.zarr", ["y", "x"], [1.0, 2.0])
    swapped = dataset("b.zarr", ["x", "y"], [1.0, 2.0])
    with refused("(y, x)", "(x, y)"):
        average(first, swapped, output="out.zarr")
    turned = dataset("c.zarr", ["y", "x"], [2.0, 1.0])
    for member in ("", "/t"):
        with refused("coordinate"):
            average(first + member, turned + member, output="out.zarr")
    result = xentcli.update(first, dataset("d.zarr", ["y", "x"], [1, 2]), op="add", output=True, strict=True)
    assert (result.kept, result.output["x"].tolist()) == (["x"], [1, 2])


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
    for path in ("ema.npy", "lost", "layers/2/lost"):
        assert f"a.zarr/{path}" in warning
        assert not Path("other.zarr", path).exists()
