"""update over whole checkpoints."""

import json
import os
import stat
from itertools import pairwise
from pathlib import Path

import ml_dtypes
import numpy as np
import oracle
import pytest
import safetensors
import zarr
from stores import forms
from stores.forms import refused, sample

import xentcli

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
WRITERS = {
    "safetensors": lambda name, members: forms.write_safetensors(
        f"{name}.safetensors", members, {"step": "7"}
    ),
    "model": lambda name, members: forms.write_model(name, members, 3),
    "zarr v2": lambda name, members: forms.write_group(f"{name}.zarr", members, 2),
    "zarr v3": lambda name, members: forms.write_group(f"{name}.zarr", members, 3),
    "npz": lambda name, members: forms.write_npz(f"{name}.npz", members),
}
each_writable = pytest.mark.parametrize("kind", list(WRITERS)[:-1])
save = WRITERS["safetensors"]


def checkpoint(seed, prefix=""):
    members = {
        "embed": sample((9, 4), "bfloat16", seed),
        "layer/0.weight": sample((3, 5, 2), "float32", seed),
        "layer/0.bias": sample((3,), "float16", seed),
        "gain": sample((), "float64", seed),
        "empty": sample((0, 2), "float32", seed),
        "steps": np.array([seed, 2**61 + 1]),
    }
    return {prefix + key: array for key, array in members.items()}


OLD, NEW = checkpoint(1), checkpoint(2)


def assert_holds(name, op, kept=(), **options):
    found = forms.read(name) if isinstance(name, str) else name
    assert found.keys() == OLD.keys()
    for key, array in OLD.items():
        oracle.assert_same_bits(
            found[key], array if key in kept else oracle.update(array, NEW[key], op, **options)
        )


def modes():
    return {path: stat.S_IMODE(path.stat().st_mode) for path in Path().rglob("*")}


# Each kind leads once beside its like, and once beside another.
@pytest.mark.parametrize(
    ("ours", "theirs"), [*zip(WRITERS, WRITERS, strict=True), *pairwise([*WRITERS, "safetensors"])]
)
def test_any_two_containers_into_any_other(ours, theirs):
    params, update = WRITERS[ours]("old", OLD), WRITERS[theirs]("new", NEW)
    for output in ("out.safetensors", "out.zarr", "out" if ours == "model" else True):
        result = xentcli.update(params, update, op="lerp", scale=0.25, output=output, strict=True)
        assert (result.tensors, result.elements, result.kept) == (5, 70, ["steps"])
        assert_holds(result.output, "lerp", ["steps"], scale=0.25)


@pytest.mark.parametrize("op", ["assign", "add", "sub"])
def test_integers_take_part_without_a_scale(op):
    assert xentcli.update(save("old", OLD), save("new", NEW), op=op, output="out.safetensors").kept == []
    assert_holds("out.safetensors", op)


@each_writable
@pytest.mark.parametrize("in_place", [False, True])
def test_dtype_is_for_updated_floats(kind, in_place):
    params = WRITERS[kind]("old", OLD)
    target = {"in_place": True} if in_place else {"output": params.replace("old", "out")}
    options = {"scale": 2, "dtype": "bfloat16"}
    result = xentcli.update(params, save("new", NEW), op="sub", exclude=["*.bias"], **options, **target)
    assert sorted(result.kept) == ["layer/0.bias", "steps"]
    assert_holds(result.output, "sub", result.kept, **options)
    if kind == "model":
        index = json.loads(Path(result.output, "model.safetensors.index.json").read_text())
        assert index["metadata"]["total_size"] == sum(a.nbytes for a in forms.read(result.output).values())


def test_members_on_one_side_alone():
    params = save("old", OLD)
    update = save("new", {key: NEW[key] for key in NEW if key != "gain"} | {"head": NEW["gain"]})
    with refused("new.safetensors has members", "head; leave them out with exclude"):
        xentcli.update(params, update, op="add", output="out.safetensors")
    with refused("gain", "strict=True"):
        xentcli.update(params, update, op="add", output="out.safetensors", exclude=["head"], strict=True)
    result = xentcli.update(params, update, op="add", output=True, exclude=["head"])
    assert (result.kept, ["gain" in warning for warning in result.warnings]) == (["gain"], [True])
    assert_holds(result.output, "add", ["gain"])
    assert not xentcli.update(params, update, op="add", output=True, exclude=["head", "g*"]).warnings


@pytest.mark.parametrize(("ours", "theirs"), [("", "module."), ("transformer.", ""), ("a.b.", "_orig_mod/")])
def test_the_suggested_prefixes_work(ours, theirs):
    params, update = save("old", checkpoint(1, ours)), save("new", checkpoint(2, theirs))
    prefixes = [prefix for prefix in (theirs, ours) if prefix]
    with refused("try " + " ".join(f"strip_prefix {prefix}" for prefix in prefixes) + ","):
        xentcli.update(params, update, op="add", output=True)
    # A member is excluded by its name with or without the prefix.
    exclude = ["gain", f"{ours}embed", f"{theirs}steps"]
    result = xentcli.update(params, update, op="add", output=True, strip_prefix=prefixes, exclude=exclude)
    found = {key.removeprefix(ours): array for key, array in result.output.items()}
    assert_holds(found, "add", ["gain", "embed", "steps"])


def test_an_exclusion_that_matches_only_a_part_of_a_name_is_refused():
    params, update = save("old", OLD), save("new", NEW | {"bias": NEW["gain"]})
    for part in ("layer", "weight", "layer/0"):
        with refused("matches no whole name", "layer/0.", f"'*{part}*'"):
            xentcli.update(params, update, op="add", in_place=True, exclude=["bias", part])
    # One that names a member of the other input, or nothing at all, is as it was meant.
    assert xentcli.update(params, update, op="add", output=True, exclude=["bias", "*.mask", "emb"]).kept == []


def test_no_prefix_is_suggested_that_would_pair_two_different_heads():
    head = {"weight": sample((2, 2)), "bias": sample((2,))}
    params = save("old", OLD | {f"classifier.{key}": array for key, array in head.items()})
    update = save("new", NEW | {f"vocab.{key}": array for key, array in head.items()})
    with refused("; leave them out with exclude"):
        xentcli.update(params, update, op="sub", output=True)


def test_lone_arrays_match_whatever_their_names():
    params, update = save("old", {"a": OLD["embed"]}), save("new", NEW)
    expected = oracle.update(OLD["embed"], NEW["embed"], "add")
    for output in ("out.npy", "out.zarr"):
        xentcli.update(params, f"{update}/embed", op="add", output=output)
        oracle.assert_same_bits(forms.read(output), expected)
    xentcli.update(params, NEW["embed"], op="add", output="out.safetensors")
    oracle.assert_same_bits(forms.read("out.safetensors")["a"], expected)


def test_what_does_not_match_is_refused_before_any_work():
    params = save("old", OLD)
    for change, cause in (
        ({"embed": sample((4, 9))}, "(9, 4) but new.safetensors/embed has (4, 9)"),
        ({"steps": sample((2,))}, "cannot hold"),
        ({"gain": np.array(1j, np.complex64)}, "cannot hold"),
    ):
        update = save("new", NEW | change)
        with refused(cause, "exclude"):
            xentcli.update(params, update, op="add", output="out.zarr")
    update = save("new", NEW | {"m.gain": NEW["gain"]})
    with refused("same after strip_prefix"):
        xentcli.update(params, update, op="add", output="out.zarr", strip_prefix=["m."])
    with refused("name one"):
        xentcli.update(params, NEW["gain"], op="add", output="out.zarr")
    with refused("out.npy can hold one array"):
        xentcli.update(params, params, op="add", output="out.npy")
    with refused("cannot take a scale"):
        xentcli.update(f"{params}/steps", NEW["steps"], op="add", scale=2, output="out.npy")


@pytest.mark.parametrize("names", [("a", "../b"), ("a", "a/b"), ("a", "zarr.json"), ("a", "/b")])
def test_member_names_cannot_break_out_of_a_zarr_output(names):
    params = save("old", dict.fromkeys(names, OLD["embed"]))
    with refused("write safetensors"):
        xentcli.update(params, params, op="add", output="out.zarr")


def test_a_model_folder_keeps_its_shards_and_other_files():
    os.mkdir("blobs")
    params, update = forms.write_model("old", OLD, 3), forms.write_model("new", NEW, 1)
    # As in a model cache.
    for file in os.listdir(params):
        os.rename(f"old/{file}", f"blobs/{file}")
        os.symlink(f"../blobs/{file}", f"old/{file}")
    os.mkdir("old/pooling")
    Path("old/pooling/config.json").write_text("{}")
    xentcli.update(params, update, op="add", output="out/")
    assert_holds("out", "add")
    assert sorted(os.listdir("out")) == sorted(os.listdir("old"))
    for file in ("config.json", "pooling/config.json", "model.safetensors.index.json"):
        assert Path("out", file).read_bytes() == Path("old", file).read_bytes()
    for shard in Path("out").glob("*.safetensors"):
        assert not shard.is_symlink()
        assert forms.read(str(shard)).keys() == forms.read(f"old/{shard.name}").keys()
        assert safetensors.safe_open(shard, "numpy").metadata() == {"format": "pt"}
    with refused("out.npz"):
        xentcli.update(params, update, op="add", output="out.npz")


def test_types_that_cannot_be_computed_with_are_copied():
    quantised = np.arange(6, dtype=np.uint8).reshape(2, 3).view(ml_dtypes.float8_e4m3fn)
    params = save("old", {"a": OLD["embed"], "q": quantised})
    with refused("old.safetensors/q", "F8_E4M3", "exclude"):
        xentcli.update(params, params, op="lerp", scale=0.5, output="out.safetensors")
    xentcli.update(params, params, op="assign", output="out.safetensors", exclude=["q"])
    before, after = (dict(safetensors.deserialize(Path(f).read_bytes())) for f in (params, "out.safetensors"))
    assert before == after

    group = zarr.open_group(forms.write_group("old.zarr", {"a": OLD["gain"]}))
    group.create_array("names", shape=(2,), dtype=str)[...] = ["x", "yy"]
    xentcli.update("old.zarr", "old.zarr", op="add", output="out.zarr", exclude=["names"])
    assert zarr.open_array("out.zarr/names")[...].tolist() == ["x", "yy"]
    for output in ("text.safetensors", True):
        with refused("old.zarr/names", "string"):
            xentcli.update("old.zarr", "old.zarr", op="add", output=output, exclude=["names"])


def test_layout_options_reach_the_members_that_they_fit():
    params = WRITERS["zarr v3"]("old", OLD)
    zarr.open_group("old.zarr/layer").attrs["kind"] = "dense"
    xentcli.update(params, save("new", NEW), op="add", output="out.zarr", chunks="2,-1", zarr_format=2)
    assert_holds("out.zarr", "add")
    assert [forms.document(f"out.zarr/{key}")["chunks"] for key in ("embed", "steps")] == [[2, 4], [2]]
    assert zarr.open_group("out.zarr/layer").attrs["kind"] == "dense"
    with refused("no member", "that rank"):
        xentcli.update(params, params, op="add", output="other.zarr", chunks="1,1,1,1")


@each_writable
def test_in_place_keeps_files_metadata_and_permissions(kind):
    params, update = WRITERS[kind]("old", OLD), save("new", NEW)
    if "zarr" in kind:
        for node in ("old.zarr", "old.zarr/layer", "old.zarr/layer/0.bias"):
            zarr.open(node).attrs["note"] = node
        Path("old.zarr/README").write_text("mine")
    for number, path in enumerate(Path().rglob("*")):
        path.chmod(0o750 if path.is_dir() else (0o600, 0o440)[number % 2])

    def described():
        files = (path for path in Path().rglob("*") if path.name.endswith((".json", ".zarray", ".zattrs")))
        return modes(), {path: json.loads(path.read_text()) for path in files}

    before = described()
    xentcli.update(params, update, op="sub", in_place=True)
    assert_holds(params, "sub")
    assert described() == before
    if kind == "safetensors":
        assert safetensors.safe_open(params, "numpy").metadata() == {"step": "7"}


@each_writable
def test_in_place_on_one_member_leaves_the_others(kind):
    params = WRITERS[kind]("old", OLD)
    xentcli.update(f"{params}/layer/0.bias", NEW["layer/0.bias"], op="add", in_place=True)
    assert_holds(params, "add", OLD.keys() - {"layer/0.bias"})


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("member", ["", "/a/w"])
def test_in_place_keeps_consolidated_metadata_true(zarr_format, member):
    weights = sample((4, 3))
    zarr.consolidate_metadata(forms.write_group("old.zarr", {"a/w": weights}, zarr_format))
    xentcli.update(f"old.zarr{member}", weights, op="add", in_place=True, dtype="float64")
    oracle.assert_same_bits(zarr.open_consolidated("old.zarr")["a/w"][...], 2 * weights.astype("f8"))


def test_in_place_keeps_the_order_of_a_npy_file():
    np.save("old.npy", np.asfortranarray(OLD["layer/0.weight"].astype(">f4")))
    xentcli.update("old.npy", "old.npy", op="add", in_place=True)
    found = np.load("old.npy")
    assert (found.dtype.str, found.flags.c_contiguous) == (">f4", False)
    np.testing.assert_array_equal(found, 2 * OLD["layer/0.weight"])


def test_in_place_refusals():
    array = OLD["embed"]
    for name in ("a.npy", "b.npy"):
        np.save(name, array)
    np.savez("a.npz", a=array)
    os.symlink("a.npy", "link.npy")
    forms.write_model("model", {"a": array}, 1)
    os.symlink("../a.npy", "model/extra.npy")
    for params, cause in (
        ("[ab].npy", "pattern"),
        ("a.npz", ".npz"),
        ("a.npz/a", ".npz"),
        ("link.npy", "link.npy is a symbolic link"),
        ("model", "model/extra.npy is a symbolic link"),
    ):
        with refused(cause, "output"):
            xentcli.update(params, array, op="add", in_place=True)
    for option in ({"chunks": "1,1"}, {"compression": "zstd"}, {"zarr_format": 2}):
        with refused("keeps the layout"):
            xentcli.update("a.npy", array, op="add", in_place=True, **option)
    with refused("round away", "strict=True"):
        xentcli.update("a.npy", array, op="add", scale=1e-4, in_place=True, strict=True)


def test_in_place_leaves_params_whole_when_the_last_member_is_damaged():
    params, update = WRITERS["zarr v3"]("old", OLD), WRITERS["zarr v3"]("new", NEW)
    os.truncate("new.zarr/steps/c/0", 3)
    with refused("new.zarr/steps/c/0"):
        xentcli.update(params, update, op="add", in_place=True)
