"""A model folder with a byte-level tokenizer, and nothing to download."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)


def write_tokenizer(folder, template=TEMPLATE, special=()):
    folder.mkdir(parents=True, exist_ok=True)
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens([*tokens[:3], *special])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_scripted_model(folder):
    write_tokenizer(folder)
    (folder / "config.json").write_text('{"rope_theta": 10000}')
    (folder / "model.safetensors").write_text("weights")
    return folder


def write_random_model(folder, dtype="bfloat16", **settings):
    """A real Llama, two layers deep, with seeded random weights."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 259}
    config = LlamaConfig(**sizes | settings, num_attention_heads=2, initializer_range=0.1)
    LlamaForCausalLM(config).to(getattr(torch, dtype)).save_pretrained(folder)
    return write_tokenizer(folder)


def write_random_experts(folder):
    """A real mixture of experts with seeded random weights, whose routing flips under noise."""
    import torch
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=259,
        hidden_size=128,
        moe_intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=16,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        initializer_range=0.1,
    )
    Qwen3MoeForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    return write_tokenizer(folder)


_TEXT = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Its widths fit no group size, as those of real towers often do not.
_TOWER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 24, "intermediate_size": 40, "num_heads": 2}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
# By model type, the config of a two-layer model.
ARCHITECTURES = {
    "qwen2": _TEXT,
    "qwen3_moe": {**_TEXT, "moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2},
    "mixtral": _TEXT | _EXPERTS,
    "gpt_oss": _TEXT | _EXPERTS | {"intermediate_size": 64, "sliding_window": 16},
    "gemma2": {**_TEXT, "sliding_window": 16},
    "gemma3": {"text_config": _TEXT, "vision_config": _TOWER, "mm_tokens_per_image": 4},
    "mistral3": {"text_config": _TEXT, "vision_config": {**_TOWER, "head_dim": 12}},
    "qwen3_5": {
        "text_config": _TEXT | _LINEAR_ATTENTION,
        "vision_config": {**_QWEN_TOWER, "out_hidden_size": 64},
    },
    "granite": _TEXT,
    "cohere": {**_TEXT, "logit_scale": 1.0},
    "llava": {"text_config": _TEXT, "vision_config": _TOWER},
    "qwen2_5_vl": {
        "text_config": {**_TEXT, "rope_parameters": _QWEN_ROPE},
        "vision_config": {**_QWEN_TOWER, "out_hidden_size": 64},
    },
    "jamba": {
        **_TEXT,
        "num_experts": 4,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
    },
}


def random_architecture(model_type, **settings):
    """One of `ARCHITECTURES`, from transformers' own classes, with seeded random weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    settings = json.loads(json.dumps(ARCHITECTURES.get(model_type, _TEXT) | settings))
    auto = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
    return auto.from_config(AutoConfig.for_model(model_type, **settings)).to(torch.bfloat16)


def write_architecture(folder, model_type, **settings):
    random_architecture(model_type, **settings).save_pretrained(folder)
    return write_tokenizer(folder)


VISION_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}[assistant]"
)


def write_vision_model(folder):
    """An Idefics3 with seeded random weights, and a processor that cuts images into tiles."""
    from transformers import AutoTokenizer, Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    text = _TEXT | {"vocab_size": 259 + len(special), "model_type": "llama"}
    tower = _TOWER | {"hidden_size": 64, "num_hidden_layers": 2, "image_size": 56}
    settings = {"image_token_id": 259, "pad_token_id": 0, "scale_factor": 2}
    model = random_architecture("idefics3", text_config=text, vision_config=tower, **settings)
    model.lm_head.weight.data[259:] = 0
    model.save_pretrained(folder)
    write_tokenizer(folder, VISION_TEMPLATE, special)
    sizes = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}
    Idefics3Processor(
        Idefics3ImageProcessorPil(**sizes),
        AutoTokenizer.from_pretrained(folder),
        image_seq_len=4,
        chat_template=VISION_TEMPLATE,
    ).save_pretrained(folder)
    return folder
