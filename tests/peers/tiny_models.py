"""Tiny random models of the classes whose logits are over a vocabulary, and what they compute."""

import dataclasses
import inspect
import json
import re
import shutil
from contextlib import ExitStack

import numpy as np
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.auto import modeling_auto

TASKS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MULTIMODAL_LM")
WIDTH, VOCABULARY, TOKENS, MOST_PARAMETERS = 32, 200, (2, 8), 8_000_000
# The first pattern that matches a whole key gives its value, where that is less than the default.
SIZES = {
    r".*vocab_size.*|n_words": VOCABULARY,
    r".*(token_id|token_index)": 3,
    r"(qk_rope_head|qk_nope_head|rotary)_dim": 8,
    r".*(head_dim|head_size)|d_kv|d_head|kv_channels": 16,
    r".*(heads?|key_value_groups)": 2,
    r"n_groups?|topk_group|mamba_n_groups|.*experts_per_tok|moe_(top_?)?k|top_k(_experts)?": 1,
    r".*experts?(_num)?": 2,
    r".*(intermediate|ffn|inner|mlp|_ff|feed_forward).*(size|dim)|d_ff|dff|d_inner|n_inner": 48,
    r"(\w+_)?(hidden|embedding|embed|emb|model|proj|projection|output)_(size|dim|width)\w*": WIDTH,
    r"d_model|n_embd|dim|dim_model|lru_width|d_latents": WIDTH,
    r"(base|latent)_channels|num_filters|codebook_(size|dim)": WIDTH,
    r".*(rank|state_size|d_state|chunk_size)": 16,
    r".*(position_embeddings|positions)": 64,
}
LAYERS = r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth"
# What no pattern gets right, by the `model_type` of a config or of a part of one.
MAMBA, SECTIONS = {"mamba_n_heads": 4, "mamba_d_head": 16}, {"rope_type": "default", "rope_theta": 1e4}
BY_POSITION = {"rope_parameters": SECTIONS | {"mrope_section": [2, 2, 4], "partial_rotary_factor": 1.0}}
SPECIAL = {
    "bamba|falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "mamba2": {"num_heads": 4},
    "(glm4v|glm4v_moe|glm_ocr|qwen2_vl|qwen2_5_vl|qwen2_5_omni|paddleocr_vl|cosmos3_edge)_text": BY_POSITION,
    "ernie4_5_vl_moe_text": BY_POSITION,
    "hy_v4_vl_text": {"rope_parameters": SECTIONS | {"mrope_section": [2, 1, 1]}},
    "hunyuan_vl_text": BY_POSITION | {"head_dim": 16},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "florence_vision": dict.fromkeys(("embed_dim", "num_heads", "num_groups"), (4, 4, 4, 4)),
    "blip-2|instructblip": {"image_token_index": 3},
    "emu3": {"vocabulary_map": {"<image>": 3}},
    "fast_vlm": {
        "vision_config": {"model_type": "clip_vision_model", "hidden_size": 24, "num_hidden_layers": 1}
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": BY_POSITION["rope_parameters"]}},
    "hunyuan_.*|ministral": {"head_dim": 16},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "tie_word_embeddings": False,
    },
    "deepseek_v2|dots1": {"num_experts_per_tok": 1, "n_routed_experts": 2, "n_shared_experts": 1},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "dense"]},
    "diffusion_gemma_text": {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 16},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "ibert": {"hidden_act": "gelu"},
    "kolibri1_1": {"index_num_heads": 1},
    "led": {"attention_window": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "is_decoder": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid", "hybrid"], "attention_hidden_size": 2 * WIDTH},
    "step3p.*": {"sliding_window": 16},
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "chameleon": {"vocabulary_map": {"<image>": 3, "IMGIMGAZ": 30}},
    "inkling2.*text": {"unpadded_vocab_size": VOCABULARY - 7},
}
# Keys that may bear on a head. One model of each class has other values for them, and one lacks them.
VARIED = {
    r"(.*_)?(eps|epsilon)": 0.003,
    r".*soft_?cap.*": 1.5,
    r"logits?_scal(e|ing)|.*(head|output|width)_multiplier": 0.4,
    r"dim_model_base": 8,
    r"unpadded_vocab_size": VOCABULARY - 7,
    r"(lm_head|decoder|classifier|norm|use)_bias|tie_word_embeddings|legacy": lambda default: not default,
    r"hidden_act|activation|classifier_activation": lambda default: (
        "gelu_new" if default == "gelu" else default
    ),
}


class UnshrinkableError(Exception):
    pass


def model_classes():
    """Pairs of a `model_type` and the name of a class."""
    tables = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS)
    found = {(model_type, name) for table in tables for model_type, name in table.items()}
    # A class that serves for the language model within a wrapper is listed under both types.
    return sorted((kind, name) for kind, name in found if (f"{kind}_text", name) not in found)


def rule_for(key, rules):
    return next((value for pattern, value in rules.items() if re.fullmatch(pattern, key)), None)


def tiny_settings(config, varied, layers):
    """Keywords for a small config of that one's class."""
    settings = {}
    for field in dataclasses.fields(config):
        key, value = field.name, vars(config).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = {"model_type": value.model_type} | tiny_settings(value, varied, layers)
        elif (other := rule_for(key, VARIED)) is not None:
            if varied:
                settings[key] = other(value) if callable(other) else other
        elif key == "num_key_value_heads":
            settings[key] = 2
        elif type(value) is int and (field.default is not None or "head" not in key):
            size = layers if re.fullmatch(LAYERS, key) else rule_for(key, SIZES)
            settings[key] = min(value, size or value)
    return settings | (rule_for(config.model_type, SPECIAL) or {})


def small_model(model_class, config):
    count = 0

    def refuse_large(module, name, parameter):
        nonlocal count
        count += 0 if parameter is None else parameter.numel()
        if count > MOST_PARAMETERS:
            raise UnshrinkableError(f"{type(module).__name__}.{name} is {tuple(parameter.shape)}")

    with torch.nn.modules.module.register_module_parameter_registration_hook(refuse_large):
        model = model_class(config)
    # Norms of 1 and biases of 0 would hide a step that is left out.
    biases = [buffer for name, buffer in model.named_buffers() if name.endswith("logits_bias")]
    for tensor in (*model.parameters(), *biases):
        if tensor.is_floating_point():
            tensor.data += 0.2 * torch.randn_like(tensor)
    return model


def inputs_of(model):
    ids = torch.randint(4, 20, TOKENS)
    names, config = inspect.signature(model.forward).parameters, model.config
    inputs = {"input_ids": ids}
    if "decoder_input_ids" in names and config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
        if "input_ids" not in names:
            # In place of sound or pictures.
            encoded = BaseModelOutput(last_hidden_state=torch.randn(*TOKENS, WIDTH))
            encoded.attention_mask = None
            inputs = {"decoder_input_ids": ids, "encoder_outputs": encoded}
    if config.model_type == "udop":
        inputs["bbox"] = torch.zeros(*TOKENS, 4)
    if config.model_type in ("blip-2", "instructblip"):
        inputs["pixel_values"] = torch.randn(TOKENS[0], 3, *[config.vision_config.image_size] * 2)
        inputs |= {"qformer_input_ids": ids} if "qformer_input_ids" in names else {}
    if config.model_type == "kosmos-2":
        inputs["image_embeds"] = torch.randn(TOKENS[0], 1, WIDTH)
        inputs["image_embeds_position_mask"] = torch.arange(TOKENS[1]).expand(TOKENS) == 0
    return inputs | {"use_cache": False} if "use_cache" in names else inputs


@torch.no_grad()
def computed(model):
    """Its logits, its last hidden states, and what went into the norm that gave those, if one did."""
    states, norms = [], []

    def note_states(module, arguments, output):
        if getattr(output, "last_hidden_state", None) is not None and not hasattr(output, "logits"):
            states.append(output.last_hidden_state.clone())

    def note_norm(module, arguments, output):
        if len(arguments) == 1 and isinstance(output, torch.Tensor):
            norms.append((module, arguments[0].clone(), output.clone()))

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                hooks.enter_context(module.register_forward_hook(note_states))
            elif "Norm" in type(module).__name__:
                hooks.enter_context(module.register_forward_hook(note_norm))
        found = {"logits": model.eval()(**inputs_of(model)).logits, "hidden": states[-1]}
    names = {module: name for name, module in model.named_modules()}
    for module, given, output in norms:
        # A norm within a numbered layer is that layer's own.
        if torch.equal(output, states[-1]) and not re.search(r"\.\d+\b", names[module]):
            found["before_norm"] = given
    if not all(tensor.isfinite().all() for tensor in found.values()):
        raise UnshrinkableError("it overflows")
    return found


def without_defaults(saved, given):
    """A config as older versions wrote it: an absent key stands for the class's default."""
    return {
        key: without_defaults(value, given[key]) if isinstance(given.get(key), dict) else value
        for key, value in saved.items()
        if key in given or rule_for(key, VARIED) is None
    }


def config_class_of(model_type, model_class):
    """Some types have a config of their own, and borrow another type's model."""
    own, usual = transformers.CONFIG_MAPPING[model_type], model_class.config_class
    return usual if "text_config" in own.sub_configs and "text_config" not in usual.sub_configs else own


def save_tiny(model_type, name, folder, varied, inner=None):
    """Writes `model/`, and the arrays of `computed` for the model that transformers loads from there."""
    failures = []
    # Some types need more layers, to have one of each kind, and some need all that they have.
    for layers in (2, 6, None):
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(0)
        try:
            model_class = getattr(transformers, name)
            config_class = config_class_of(model_type, model_class)
            usual = config_class(text_config={"model_type": inner}) if inner else config_class()
            settings = tiny_settings(usual, varied, layers)
            settings |= {"is_decoder": True} if name == "ReformerModelWithLMHead" else {}
            model = small_model(model_class, config_class(**json.loads(json.dumps(settings))))
            model.save_pretrained(folder / "model", max_shard_size="60KB" if varied else "1GB")
            if not varied:
                file = folder / "model" / "config.json"
                file.write_text(json.dumps(without_defaults(json.loads(file.read_text()), settings)))
            model, report = model_class.from_pretrained(
                folder / "model",
                config=config_class.from_pretrained(folder / "model"),
                output_loading_info=True,
            )
            if report["missing_keys"]:
                raise UnshrinkableError(f"transformers does not load {min(report['missing_keys'])} again")
            for key, tensor in computed(model).items():
                np.save(folder / f"{key}.npy", tensor.float().numpy())
            return
        except Exception as error:
            failures.append(error)
    raise UnshrinkableError(name) from failures[0]
