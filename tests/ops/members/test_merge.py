"""merge over whole checkpoints."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import oracle
import pytest
from command import xent
from stores import forms
from stores.forms import refused, sample

import xentcli

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


def checkpoint(seed, prefix=""):
    members = {
        "embed": sample((9, 4), "bfloat16", seed),
        "layer/0.weight": sample((3, 5, 2), "float32", seed),
        "gain": sample((), "float16", seed),
        "empty": sample((0, 2), "float32", seed),
        "steps": np.array(seed),
    }
    return {prefix + key: array for key, array in members.items()}


def save(name, members):
    return forms.write_safetensors(f"{name}.safetensors", members, {"name": name})


def assert_merged(found, seeds, weights, kept=("steps",), base=None):
    first = checkpoint(seeds[0] if base is None else base)
    assert found.keys() == first.keys()
    for key, array in first.items():
        start = 0 if base is None else oracle.exact(array)
        total = start + sum(
            w * (oracle.exact(checkpoint(seed)[key]) - start) for seed, w in zip(seeds, weights, strict=True)
        )
        expected = (
            array
            if key in kept
            else oracle.stored(total, {"embed": "bfloat16", "gain": "float16"}.get(key, "float32"))
        )
        oracle.assert_same_bits(found[key], expected)


def test_any_mix_of_containers_and_the_first_gives_the_layout():
    inputs = [
        forms.write_model("model", checkpoint(1), 3),
        forms.write_group("b.zarr", checkpoint(2, "module."), 2),
        forms.write_npz("c.npz", checkpoint(3), compressed=True),
        save("d", checkpoint(4, "module.")),
    ]
    result = xentcli.merge(inputs, output="soup", strip_prefix="module.", strict=True)
    assert_merged(forms.read("soup"), [1, 2, 3, 4], [0.25] * 4)
    assert (result.inputs, result.weights) == (inputs, [0.25] * 4)
    assert (result.tensors, result.elements, result.kept) == (4, 67, ["steps"])
    assert result.bytes_read == 4 * result.bytes_written - 3 * 8
    assert {path.name for path in Path("soup").iterdir()} == {path.name for path in Path("model").iterdir()}


def test_a_base_gives_the_layout_and_the_kept_members():
    base, tuned = forms.write_model("base", checkpoint(0)), [save(f"t{i}", checkpoint(i)) for i in (1, 2)]
    result = xentcli.merge(tuned, base=base, weights="0.75,-0.5", exclude="gain", output="out", strict=True)
    assert_merged(forms.read("out"), [1, 2], [0.75, -0.5], ["steps", "gain"], base=0)
    assert (result.inputs, result.weights) == (tuned, [0.75, -0.5])


def test_a_pattern_gives_one_input_for_each_match_in_natural_order():
    for seed in (10, 2, 1):
        forms.write_model(f"step-{seed}", checkpoint(seed))
    result = xentcli.merge(["step-*", save("x", checkpoint(5))], weights=[0.5, 0.25, 2, 1], output=True)
    assert result.inputs == ["step-1", "step-2", "step-10", "x.safetensors"]
    assert_merged(result.output, [1, 2, 10, 5], [0.5, 0.25, 2, 1])
    save("dump", {f"w_{i}": np.full(3, float(i)) for i in (1, 2, 6)})
    assert xentcli.merge("dump.safetensors/w_*", output=True).output.tolist() == [3, 3, 3]
    assert xentcli.merge("step-*/gain", output=True).inputs[-1] == "step-10/gain"


def test_the_command_and_a_config_file():
    names = [save(f"c{seed}", checkpoint(seed)) for seed in (1, 2)]
    done = xent("merge", *names, "--weights", "-0.5,1.5", "-o", "a.zarr", "--json")
    assert json.loads(done.stdout)["weights"] == [-0.5, 1.5]
    Path("job.toml").write_text(
        f'[[steps]]\ncommand = "merge"\ninputs = {names}\nweights = [-0.5, 1.5]\noutput = "b.zarr"'
    )
    xentcli.run("job.toml")
    for output in ("a.zarr", "b.zarr"):
        assert_merged(forms.read(output), [1, 2], [-0.5, 1.5])


def test_what_does_not_fit_is_refused_before_any_work():
    good, other = save("good", checkpoint(1)), checkpoint(2)
    for members, words in (
        (other | {"head": other["gain"]}, ["bad.safetensors has members that good.safetensors lacks: head"]),
        (
            {key: other[key] for key in other if key != "gain"},
            ["that bad.safetensors lacks: gain", "exclude"],
        ),
        (other | {"embed": sample((4, 9))}, ["(9, 4) but bad.safetensors/embed has (4, 9)"]),
        (checkpoint(2, "module."), ["try strip_prefix module."]),
    ):
        inputs = [good, good, save("bad", members)]
        with refused(*words):
            xentcli.merge(inputs, output="out.safetensors")
    for inputs, options, cause in (
        ([good] * 3, {"weights": [0.5, 0.5]}, "2 numbers for 3 inputs (good.safetensors"),
        ([good] * 2, {"weights": [0, 0]}, "all 0"),
        ([good] * 2, {"weights": "1,nan"}, "weights must be numbers"),
        ([good] * 2, {"weights": [1, 1e-40]}, "weights must be numbers"),
        ([good] * 1001, {}, "limit of 1,000"),
        ([], {}, "a list of arrays or paths"),
        (np.ones((2, 3)), {}, "a list of arrays or paths"),
        ("none-*", {}, "matches nothing"),
        ([good], {"base": "*.safetensors"}, "matches 2"),
        ([[1, 2], [3, 4]], {}, "int64, which cannot take weights"),
        ([good], {"output": None}, "needs output"),
        ([good] * 2, {"output": good, "overwrite": True}, "is also an input"),
    ):
        with refused(cause):
            xentcli.merge(inputs, **{"output": "out.safetensors"} | options)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_the_bits_do_not_depend_on_the_budget(dtype):
    arrays = [sample((200, 1000), dtype, seed) for seed in range(12)]
    names = [forms.write_npy(f"{i}.npy", array) for i, array in enumerate(arrays[:-1])]
    names.append(forms.write_v3("last.zarr", arrays[-1], (8, 1000)))
    expected = xentcli.merge(arrays[1:], base=arrays[0], output=True, threads=1).output
    for memory in ("1MiB", "3MiB"):
        result = xentcli.merge(names[1:], base=names[0], output=True, memory=memory, threads=2)
        assert (result.blocks > 1, result.bytes_read) == (True, sum(array.nbytes for array in arrays))
        oracle.assert_same_bits(result.output, expected)


def test_memory_and_descriptors_do_not_grow_with_the_inputs():
    small = {f"layers.{i}.weight": np.ones(1, np.float32) for i in range(10)}
    name = save("x", small | {"large": np.ones(1 << 18, np.float32)})
    script = f"""
import re, resource, xentcli
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
for count in (10, 150):
    result = xentcli.merge([{name!r}] * count, output=True, threads=2, memory="32MiB")
    assert result.output["large"].min() == 1
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    if not Path("/proc/self/status").exists():
        pytest.skip("needs Linux's /proc")
    few, many = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert many - few < 16 << 10


@pytest.mark.parametrize("output", ["soup.safetensors", "soup.zarr"])
def test_a_dry_run_names_each_member(output):
    result = xentcli.merge([save("a", checkpoint(1)), save("b", checkpoint(2))], output=output, dry_run=True)
    names = [tensor["name"] for tensor in result.plan["tensors"]]
    assert sorted(names) == sorted(f"{output}/{key}" for key in checkpoint(1))
