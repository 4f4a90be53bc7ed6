"""What each `model_type` of transformers does between its hidden states and its logits.

A layer is named without `.weight`, and without the names of the modules that hold the whole language
model, such as `model.`. Of several names or keys in one string, the first that the model has counts.
`make test-peers` checks the entries against transformers.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from xentcli.ops.logits.heads.checkpoint import ModelConfig


class NormLayer(NamedTuple):
    # Empty for a norm without weights.
    names: str
    # A number, or its keys in the config.
    epsilon: float | str
    # True for a LayerNorm, false for an RMSNorm.
    centred: bool
    # Added to the stored weights.
    offset: float = 0.0


class DenseLayer(NamedTuple):
    names: str


class Activation(NamedTuple):
    # Its name in transformers. The config may override it under `key`.
    name: str
    key: str | None = None


class Family(NamedTuple):
    # The last step of the base model, where that is a norm that no layer owns.
    final_norm: NormLayer | None = None
    # The layers between the base model's hidden states and the matrix.
    layers: tuple[DenseLayer | Activation | NormLayer, ...] = ()
    matrix: str = "lm_head"
    # The embeddings replace a matrix that is not stored, if the config ties them to it.
    embeddings: str = "embed_tokens"
    # The whole name of a tensor that stands in for the matrix's own bias.
    bias: str = ""
    # The factor of the logits. With `scales_states` it comes before the product, and so misses any bias.
    scale: Callable[[ModelConfig], float] | None = None
    scales_states: bool = False
    # The config's keys for the soft cap, and for the number of classes that are kept.
    cap: str | None = None
    cut: str | None = None
    # The part of the config that has the language model's keys, where there is such a part.
    section: str = "text_config"
    # Set for a wrapper, which has its inner model's final norm and embeddings: that model's default type.
    wraps: str | None = None
    # A config key, and the spec that applies instead if that key is switched from its default.
    variant: "tuple[str, HeadSpec] | None" = None
    # Values for keys that the config lacks.
    defaults: Mapping[str, Any] = {}

    def but(self, **changes: Any) -> Self:
        """Returns a changed copy. Other keywords than fields set defaults; `tied` is tie_word_embeddings."""
        fields = {name: changes.pop(name) for name in self._fields if name in changes}
        defaults = {"tie_word_embeddings" if key == "tied" else key: value for key, value in changes.items()}
        return self._replace(**fields, defaults={**self.defaults, **defaults})


class Delegate(NamedTuple):
    """A model whose logits are those of another that it holds."""

    section: str
    default_type: str | None = None
    # The prefix of the inner model's tensor names.
    scope: str = ""


# A string says why xent cannot apply the head.
HeadSpec = Family | Delegate | str


def rms_norm(names: str, epsilon: float | str = "rms_norm_eps", offset: float = 0.0) -> NormLayer:
    return NormLayer(names, epsilon, False, offset)


def layer_norm(names: str, epsilon: float | str = "layer_norm_eps", offset: float = 0.0) -> NormLayer:
    return NormLayer(names, epsilon, True, offset)


def times(key: str) -> Callable[[ModelConfig], float]:
    return lambda config: config.positive(key) or 1.0


def over(key: str) -> Callable[[ModelConfig], float]:
    return lambda config: 1 / (config.positive(key) or 1.0)


def _t5_scale(config: ModelConfig) -> float:
    """Only the first T5 models scale. Older configs identify them by their tied embeddings."""
    scales = config.settings.get("scale_decoder_outputs", config.settings["tie_word_embeddings"])
    return 1.0 if scales is False else float(over("d_model")(config) ** 0.5)


def _minicpm_scale(config: ModelConfig) -> float:
    return base * over("hidden_size")(config) if (base := config.positive("dim_model_base")) else 1.0


def _transform(
    dense: str, activation: Activation, norm: str, epsilon: float | str = "layer_norm_eps"
) -> Family:
    """Describes a masked language model's head: a dense layer, an activation and a LayerNorm."""
    layers = (DenseLayer(dense), activation, layer_norm(norm, epsilon))
    return Family(layers=layers, embeddings="embeddings.word_embeddings").but(tied=True, layer_norm_eps=1e-12)


def _wrapper(default_type: str, **changes: object) -> Family:
    return Family(wraps=default_type).but(**changes)


SOFTCAP, EPSILON = "final_logit_softcapping", "layer_norm_epsilon"
GELU, GELU_TANH, HIDDEN_ACT = Activation("gelu"), Activation("gelu_new"), Activation("gelu", "hidden_act")

LLAMA = Family(rms_norm("norm")).but(rms_norm_eps=1e-6)
MIXTRAL = LLAMA.but(rms_norm_eps=1e-5)
QWEN_NEXT = LLAMA.but(final_norm=rms_norm("norm", offset=1))
GEMMA = QWEN_NEXT.but(tied=True)
GEMMA4 = LLAMA.but(tied=True, cap=SOFTCAP)
GRANITE = LLAMA.but(scale=over("logits_scaling"))
STABLELM = Family(layer_norm("norm")).but(layer_norm_eps=1e-5)
COHERE = STABLELM.but(tied=True, scale=times("logit_scale"), logit_scale=0.0625)
JAMBA = LLAMA.but(final_norm=rms_norm("final_layernorm"))
MAMBA = Family(rms_norm("norm_f norm", EPSILON), embeddings="embeddings embedding").but(
    layer_norm_epsilon=1e-5
)
INKLING = LLAMA.but(matrix="lm_head unembed", cut="unpadded_vocab_size")
MUSE = MIXTRAL.but(scale=times("output_multiplier"), cap=SOFTCAP, final_logit_softcapping=20)
GPT2 = Family(layer_norm("ln_f", EPSILON), embeddings="wte").but(tied=True, layer_norm_epsilon=1e-5)
NEOX = STABLELM.but(
    final_norm=layer_norm("final_layer_norm"), matrix="embed_out lm_head", embeddings="embed_in"
)
BART = Family(embeddings="decoder.embed_tokens shared", bias="final_logits_bias").but(tied=True)
MBART = BART.but(final_norm=layer_norm("decoder.layer_norm", 1e-5))
MT5 = BART.but(final_norm=rms_norm("decoder.final_layer_norm", EPSILON), layer_norm_epsilon=1e-6)
T5 = MT5.but(scale=_t5_scale, scales_states=True, d_model=512)
T5GEMMA = GEMMA.but(final_norm=rms_norm("decoder.norm", offset=1), matrix="lm_head.out_proj", cap=SOFTCAP)
SPEECH = MBART.but(matrix="proj_out", final_norm=layer_norm("decoder.norm", 1e-5))

BERT = _transform(
    "cls.predictions.transform.dense",
    HIDDEN_ACT,
    "cls.predictions.transform.LayerNorm cls.predictions.transform.layer_norm",
).but(matrix="cls.predictions.decoder", bias="cls.predictions.bias")
ROBERTA = _transform("lm_head.dense", GELU, "lm_head.layer_norm lm_head.norm").but(
    matrix="lm_head.decoder", bias="lm_head.bias"
)
ELECTRA = _transform("generator_predictions.dense", GELU, "generator_predictions.LayerNorm")
ALBERT = _transform("predictions.dense", HIDDEN_ACT, "predictions.LayerNorm").but(hidden_act="gelu_new")
REMBERT = _transform("cls.predictions.dense", HIDDEN_ACT, "cls.predictions.LayerNorm")
DISTILBERT = _transform("vocab_transform", Activation("gelu", "activation"), "vocab_layer_norm", 1e-12)
NEW_DEBERTA = _transform("lm_predictions.lm_head.dense", HIDDEN_ACT, "lm_predictions.lm_head.LayerNorm").but(
    matrix="embeddings.word_embeddings", bias="lm_predictions.lm_head.bias", layer_norm_eps=1e-7
)
MODERNBERT = _transform(
    "head.dense lm_head.dense projection_head.dense",
    Activation("gelu", "classifier_activation"),
    "head.norm lm_head.norm projection_head.norm",
    "norm_eps",
).but(final_norm=layer_norm("final_norm", "norm_eps"), embeddings="embeddings.tok_embeddings", norm_eps=1e-5)
ULTRABERT = LLAMA.but(layers=(DenseLayer("head.linear1"), GELU_TANH, DenseLayer("head.linear2"), GELU_TANH))
ESMC = _transform("lm_head.dense", GELU, "lm_head.layer_norm", 1e-5).but(matrix="lm_head.decoder", tied=False)

_SPECS: dict[str, HeadSpec] = {
    # Decoders
    "aria_text axk1 axk2 deepseek_v2 deepseek_v3 deepseek_v32 doge dots1 flex_olmo flint": LLAMA,
    "kolibri1 kolibri1_1 laguna llama mellum minicpm5_moe minimax_m2 mistral mistral4 olmo_hybrid": LLAMA,
    "ministral qwen2 qwen2_moe qwen3 qwen3_moe sarvam_mla seed_oss": LLAMA,
    "jetmoe lara_mini smollm3 youtu": LLAMA.but(tied=True),
    "afmoe apertus apertus1p5_text arcee bitnet cwm diffllama dots3_note_text emu3_text_model": MIXTRAL,
    "exaone4 exaone_moe glm4_moe glm4_moe_lite glm_moe_dsa gpt_oss hunyuan_v1_dense hunyuan_v1_moe": MIXTRAL,
    "hy_v3 hy_v4 internlm3 iquestcoder kimi_linear llama4_text longcat_flash mimo_v2_flash minimax": MIXTRAL,
    "ministral3 mixtral mllama_text_model olmo2 olmo3 olmoe phi3 phi4_multimodal solar_open": MIXTRAL,
    "ernie4_5 ernie4_5_moe zaya": MIXTRAL.but(tied=True),
    "glm glm4": LLAMA.but(rms_norm_eps=1.5625e-7),
    "helium moshi": LLAMA.but(rms_norm_eps=1e-8),
    "bailing_hybrid sarvam_moe": LLAMA.but(embeddings="word_embeddings embed_tokens"),
    "param2moe": LLAMA.but(embeddings="word_embeddings embed_tokens", tied=True),
    "deepseek_v4": LLAMA.but(matrix="head lm_head"),
    "ergo": LLAMA.but(matrix="output lm_head", rms_norm_eps=1e-12),
    "beam": LLAMA.but(cap=SOFTCAP, final_logit_softcapping=30),
    "hrm_text": LLAMA.but(final_norm=rms_norm("")),
    "nanochat": LLAMA.but(final_norm=rms_norm(""), cap=SOFTCAP, final_logit_softcapping=15),
    "blt": MIXTRAL.but(
        final_norm=rms_norm("local_decoder.norm"),
        section="decoder_config",
        embeddings="local_encoder.embed_tokens",
    ),
    "minimax_m3_vl_text qwen3_5_moe_text qwen3_5_text qwen3_next": QWEN_NEXT,
    "qwen4_exp_text qwen4_moe_text qwen4_text": Family(),
    "gemma": GEMMA,
    "gemma2 vaultgemma": GEMMA.but(cap=SOFTCAP, final_logit_softcapping=30),
    "gemma3_text": GEMMA.but(cap=SOFTCAP),
    "gemma3n_text": GEMMA4.but(final_logit_softcapping=30),
    "gemma4_text gemma4_unified_text": GEMMA4,
    "recurrent_gemma": GEMMA.but(
        final_norm=rms_norm("final_norm", offset=1), cap="logits_soft_cap", logits_soft_cap=30
    ),
    "granite granitemoe granitemoe_swa granitemoehybrid granitemoeshared": GRANITE,
    "granite_swa": GRANITE.but(tied=True, rms_norm_eps=1e-5),
    "hyperclovax": LLAMA.but(scale=times("logits_scaling")),
    "minicpm3": MIXTRAL.but(
        tied=True, scale=_minicpm_scale, scales_states=True, dim_model_base=256, hidden_size=2560
    ),
    "inkling_mm_model inkling_text": INKLING.but(
        scale=over("embedding_multiplier logits_mup_width_multiplier"),
        scales_states=True,
        logits_mup_width_multiplier=24,
    ),
    "inkling2 inkling2_loop inkling2_loop_text inkling2_text": INKLING.but(
        cap=SOFTCAP, final_logit_softcapping=30, unpadded_vocab_size=200058
    ),
    "cohere cohere2": COHERE,
    "cohere2_moe": COHERE.but(variant=("rms_norm_eps", COHERE.but(final_norm=rms_norm("norm")))),
    "cohere_compass cohere_compass_text": COHERE.but(logit_scale=None),
    "jais2 stablelm": STABLELM,
    "persimmon phi": STABLELM.but(final_norm=layer_norm("final_layernorm")),
    "phimoe": MIXTRAL.but(final_norm=layer_norm("norm", "rms_norm_eps")),
    "starcoder2": Family(layer_norm("norm", "norm_epsilon")).but(tied=True, norm_epsilon=1e-5),
    "nemotron": Family(layer_norm("norm", "norm_eps", offset=1)).but(norm_eps=1e-5),
    "olmo": Family(layer_norm("", 1e-5)),
    "jamba": JAMBA,
    "bamba": JAMBA.but(rms_norm_eps=1e-5),
    "zamba zamba2": JAMBA.but(tied=True, rms_norm_eps=1e-5),
    "falcon_h1": JAMBA.but(scale=times("lm_head_multiplier"), rms_norm_eps=1e-5),
    "lfm2 lfm2_moe lfm3": Family(rms_norm("embedding_norm", "norm_eps")).but(tied=True, norm_eps=1e-5),
    "falcon_mamba mamba": MAMBA.but(tied=True),
    "mamba2 nemotron_h": MAMBA,
    "xlstm": Family(rms_norm("out_norm", "norm_eps"), cap="output_logit_soft_cap").but(
        norm_eps=1e-6, output_logit_soft_cap=30
    ),
    "rwkv": Family(layer_norm("ln_out", 1e-5), matrix="head", embeddings="embeddings"),
    "gpt-sw3 gpt2 gpt_bigcode gpt_neo": GPT2,
    "codegen gptj": GPT2.but(tied=False),
    "exaone": MIXTRAL.but(
        final_norm=rms_norm("ln_f norm", f"{EPSILON} rms_norm_eps"), embeddings="wte embed_tokens"
    ),
    "bloom falcon": GPT2.but(embeddings="word_embeddings"),
    "mpt": GPT2.but(final_norm=layer_norm("norm_f", EPSILON)),
    "dbrx": Family(layer_norm("norm_f", 1e-5)),
    "ctrl": GPT2.but(final_norm=layer_norm("layernorm", EPSILON), embeddings="w", layer_norm_epsilon=1e-6),
    "openai-gpt": Family(embeddings="tokens_embed").but(tied=True),
    "gpt_neox": NEOX,
    "gpt_neox_japanese": NEOX.but(tied=True),
    "opt": BART.but(final_norm=layer_norm("decoder.final_layer_norm", 1e-5)),
    "xglm": Family(layer_norm("layer_norm", 1e-5)).but(tied=True),
    "biogpt": Family(layer_norm("layer_norm", 1e-5), matrix="output_projection").but(tied=True),
    "cpmant": Family(embeddings="input_embedding").but(tied=True),
    "xlnet": Family(matrix="lm_loss", embeddings="word_embedding").but(tied=True),
    "reformer": Family(layer_norm("encoder.layer_norm"), matrix="lm_head.decoder", bias="lm_head.bias").but(
        layer_norm_eps=1e-12
    ),
    "bert-generation": ROBERTA.but(layers=()),
    "git": Family(matrix="output", embeddings="embeddings.word_embeddings"),
    "modernbert modernbert-decoder": MODERNBERT.but(matrix="decoder"),
    # Masked language models
    "bert ernie layoutlm roc_bert roformer squeezebert tapas yoso": BERT,
    "big_bird fnet": BERT.but(hidden_act="gelu_new"),
    "mra": BERT.but(layer_norm_eps=1e-5),
    "nystromformer": BERT.but(hidden_act="gelu_new", layer_norm_eps=1e-5),
    "nomic_bert": BERT.but(hidden_act="silu"),
    "megatron-bert": BERT.but(final_norm=layer_norm("encoder.ln")),
    "deberta deberta-v2": BERT.but(layer_norm_eps=1e-7, legacy=True, variant=("legacy", NEW_DEBERTA)),
    "camembert data2vec-text gte ibert longformer luke mpnet roberta xlm-roberta xmod": ROBERTA,
    "jina_embeddings_v3": ROBERTA.but(layer_norm_eps=1e-5),
    "roberta-prelayernorm": ROBERTA.but(final_norm=layer_norm("LayerNorm")),
    "xlm-roberta-xl": ROBERTA.but(final_norm=layer_norm("encoder.LayerNorm"), layer_norm_eps=1e-5),
    "esm": ROBERTA.but(final_norm=layer_norm("encoder.emb_layer_norm_after")),
    "esmc": ESMC.but(final_norm=layer_norm("norm", 1e-5)),
    "convbert electra": ELECTRA.but(matrix="generator_lm_head"),
    "albert": ALBERT.but(matrix="predictions.decoder", bias="predictions.bias"),
    "rembert": REMBERT.but(matrix="cls.predictions.decoder", tied=False),
    "distilbert": DISTILBERT.but(matrix="vocab_projector"),
    "funnel": Family(embeddings="embeddings.word_embeddings").but(tied=True),
    "flaubert xlm": Family(
        matrix="pred_layer.proj", embeddings="embeddings", variant=("asm", "an adaptive softmax")
    ).but(tied=True),
    "eurobert": MIXTRAL,
    "modernvbert": MODERNBERT.but(tied=False),
    "ultrabert": ULTRABERT.but(matrix="cls head.decoder"),
    "ultravbert": ULTRABERT.but(matrix="head.decoder lm_head"),
    # Encoders with decoders
    "bart blenderbot-small led marian mvp plbart": BART,
    "blenderbot m2m_100 mbart nllb-moe pegasus pegasus_x speech_to_text": MBART,
    "bigbird_pegasus": BART.but(final_norm=layer_norm("decoder.layernorm_embedding", 1e-5)),
    "trocr": BART.but(matrix="output_projection"),
    "seamless_m4t seamless_m4t_v2": BART.but(final_norm=layer_norm("text_decoder.layer_norm", 1e-5)),
    "longt5 pop2piano t5 umt5": T5,
    "switch_transformers": T5.but(d_model=768),
    "udop": T5.but(d_model=1024),
    "mt5": MT5,
    "t5gemma": T5GEMMA.but(section="decoder", embeddings="decoder.embed_tokens", final_logit_softcapping=30),
    "t5gemma2": T5GEMMA.but(
        section="decoder", embeddings="encoder.embed_tokens encoder.text_model.embed_tokens"
    ),
    "whisper": MBART.but(matrix="proj_out"),
    "canary moonshine moonshine_streaming": SPEECH,
    "cohere_asr": Family(
        layer_norm("transf_decoder._decoder.final_layer_norm", 1e-5),
        matrix="log_softmax.mlp.layer0 proj_out",
        embeddings="transf_decoder._embedding.token_embedding",
    ),
    "cohere_asr_v2": SPEECH.but(
        final_norm=rms_norm("transf_decoder._decoder.final_norm"),
        embeddings="transf_decoder._decoder.embedding.token_embedding",
        section="decoder_config",
        rms_norm_eps=1e-6 / 4096,
    ),
    "speecht5": BART.but(matrix="text_decoder_postnet.lm_head", embeddings="decoder.prenet.embed_tokens"),
    "encoder-decoder speech-encoder-decoder vision-encoder-decoder": Delegate("decoder", scope="decoder."),
    # Multimodal models with a language model of their own
    "aria deepseek_ocr2 qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe": LLAMA,
    "qwen2_5_omni_thinker qwen3_vl_text unlimited_ocr": LLAMA,
    "cosmos3_edge dots3_note emu3 evolla glm4v glm4v_moe glm4v_text glm5_next glm_ocr llama4 mllama": MIXTRAL,
    "apertus1p5 hy_v4_vl qwen2_5_vl qwen2_vl": MIXTRAL,
    "ernie4_5_vl_moe hunyuan_vl paddleocr_vl": MIXTRAL.but(tied=True),
    "minimax_m3_vl qwen3_5 qwen3_5_moe": QWEN_NEXT,
    "step3p7": QWEN_NEXT.but(rms_norm_eps=1e-5),
    "qwen4 qwen4_exp qwen4_moe": Family(),
    "gemma3": GEMMA,
    "gemma3n": GEMMA4.but(final_logit_softcapping=30),
    "gemma4 gemma4_unified": GEMMA4,
    "diffusion_gemma": GEMMA4.but(
        final_norm=rms_norm("decoder.norm"), embeddings="decoder.embed_tokens", final_logit_softcapping=30
    ),
    "granite_docling": GRANITE.but(tied=True, logits_scaling=4, rms_norm_eps=1e-5),
    "mistral_large4": MIXTRAL.but(
        matrix="output lm_head",
        embeddings="tok_embeddings embed_tokens",
        cap=SOFTCAP,
        final_logit_softcapping=30,
    ),
    "molmo2 molmo3": LLAMA.but(final_norm=rms_norm("ln_f norm")),
    "muse_glimmer": MUSE.but(output_multiplier=26**-0.5),
    "muse_spark": MUSE.but(output_multiplier=32**-0.5),
    "kosmos-2 kosmos-2.5": STABLELM.but(final_norm=layer_norm("layer_norm"), tied=True),
    # Wrappers around any language model. They leave out its scale and cap, unless they say otherwise.
    "idefics3 llava llava_next_video omniasr perception_lm smolvlm video_llava vipllava": _wrapper("llama"),
    "deepseek_vl deepseek_vl_hybrid janus": _wrapper("llama", tied=True),
    "voxtral": _wrapper("llama", rms_norm_eps=1e-5),
    "glmasr": _wrapper("llama", tied=True, rms_norm_eps=1e-5),
    "audioflamingo3 fast_vlm llava_onevision musicflamingo qwen2_audio video_llama_3": _wrapper("qwen2"),
    "got_ocr2 internvl ovis2 pp_chart2table": _wrapper("qwen2", tied=True),
    "llava_onevision1_5 ovis2_5 qianfan_ocr": _wrapper("qwen3"),
    "fun_asr_nano lighton_ocr moss_transcribe_diarize qwen3_asr": _wrapper("qwen3", tied=True),
    "minicpmv4_6 minicpmv4_7": _wrapper("qwen3_5_text"),
    "minicpm_ocr": _wrapper("qwen3_5_text", tied=True),
    "idefics2": _wrapper("mistral"),
    "mistral3": _wrapper("mistral", tied=True),
    "cohere2_vision": _wrapper("cohere2"),
    "cosmos3_omni": _wrapper("qwen3_vl_text"),
    "exaone4_5": _wrapper("exaone4"),
    "florence2": _wrapper("bart"),
    "fuyu": _wrapper("persimmon"),
    "glm46v glmga": _wrapper("glm4v_text"),
    "kimi_k25": _wrapper("deepseek_v3", tied=True),
    "lfm2_vl": _wrapper("lfm2"),
    "lfm3_vl": _wrapper("lfm3"),
    "nemo_speechlm": _wrapper("nemotron_h"),
    "aya_vision": _wrapper("cohere2", scale=times("logit_scale")),
    "granite_speech granite_speech_plus": _wrapper("granite", tied=True, scale=over("logits_scaling")),
    "granite4_vision llava_next": _wrapper("llama", scale=over("logits_scaling")),
    "hyperclovax_vision_v2": _wrapper("hyperclovax", tied=True, scale=times("logits_scaling")),
    "paligemma": _wrapper("gemma", cap=SOFTCAP),
    "nemotron_h_omni": Delegate("text_config", "nemotron_h"),
    "blip-2 instructblip instructblipvideo": Delegate("text_config", "opt"),
    # Heads that xent cannot apply
    "chameleon": "a mask of the image tokens",
    "dia musicgen musicgen_melody": "a head for each codebook",
    "fsmt": "its base model returns logits",
    "dory": "a scale for each class",
    "idefics mobilebert": "a head in two matrices",
    "neomme": "a projection that it shares with its embeddings",
    "prophetnet": "logits from a second stream of states",
}
FAMILIES = {model_type: spec for types, spec in _SPECS.items() for model_type in types.split()}
