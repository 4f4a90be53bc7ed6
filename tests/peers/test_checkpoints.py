"""transformers loads from a merged folder what it loads from the inputs, merged."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

import xentcli

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def edit(file, change):
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))


def named_weights(folder):
    (folder / "model.safetensors.index.json").rename(folder / "mine.safetensors.index.json")
    save_file({"model.norm.weight": torch.zeros(8)}, folder / "model.safetensors")
    edit(
        folder / "config.json",
        lambda config: config.update(transformers_weights="mine.safetensors.index.json"),
    )


def tensor_in_two_shards(folder):
    first, *_, last = sorted(folder.glob("*.safetensors"))
    key, tensor = load_file(first).popitem()
    save_file(load_file(last) | {key: tensor + 1}, last, {"format": "pt"})


def config_of_version_4(folder):
    def change(config):
        config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
        config |= {"torch_dtype": config.pop("dtype"), "transformers_version": "4.51.3"}

    edit(folder / "config.json", change)


@pytest.mark.parametrize("oddity", [named_weights, tensor_in_two_shards, config_of_version_4])
def test_a_merge_of_folders(tmp_path, oddity):
    folders = [tmp_path / name for name in ("a", "b", "out")]
    for folder in folders[:2]:
        LlamaForCausalLM(LlamaConfig(vocab_size=16, **SIZES)).save_pretrained(folder, max_shard_size="1KB")
    oddity(folders[0])
    xentcli.merge(folders[:2], output=folders[2])
    first, second, merged = (LlamaForCausalLM.from_pretrained(folder).state_dict() for folder in folders)
    for key, tensor in merged.items():
        assert torch.equal(tensor, ((first[key].double() + second[key]) / 2).float()), key
