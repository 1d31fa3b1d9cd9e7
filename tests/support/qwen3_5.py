"""Tiny seeded Qwen3.5 models, and the form in which Qwen publishes them."""

import json
import re

import torch
from support import models

TINY = models.SIZES | {
    "hidden_size": 128,
    "intermediate_size": 256,
    "initializer_range": 0.05,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "rms_norm_eps": 1e-4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
FAMILIES = {
    "qwen3_5": {"tie_word_embeddings": True},
    "qwen3_5_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 4,  # All are chosen, so that no tie decides.
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 256,
    },
}


def config_of(family, **changes):
    fields = TINY | FAMILIES[family] | changes
    return models.config_class(family)(
        **fields | {"rope_parameters": {**fields["rope_parameters"]}}
    )


def seeded(config, device="cpu"):
    """With heads that remember long, which transformers' own initial values hardly give."""
    model = models.seeded(config, device)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-5, 0.5, len(parameter)))
        elif name.endswith("conv1d.weight"):
            parameter.normal_(0.2, 0.4)
    return model


def published(folder):
    """Puts the text model's checkpoint inside a multimodal one, with the keys of Qwen's configs."""
    text = json.loads((folder / "config.json").read_text())
    moved = ("quantization_config", "tie_word_embeddings")
    outer = {key: text.pop(key) for key in moved if key in text}
    text |= {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
    text |= {"full_attention_interval": 4, "mlp_only_layers": [], "output_gate_type": "swish"}
    if outer.get("quantization_config", {}).get("quant_method") == "gptq":
        left_out = ("attn", "shared_expert", "mtp", "visual")
        outer["quantization_config"]["dynamic"] = {"lm_head": {}} | {
            f"-:.*{name}.*": {} for name in left_out
        }
    outer |= {"model_type": text["model_type"].removesuffix("_text"), "text_config": text}
    (folder / "config.json").write_text(json.dumps(outer | {"vision_config": {"depth": 1}}))

    def change(tensors):
        for key in list(tensors):
            tensor = tensors.pop(key)
            is_wide = key.endswith(("A_log", "linear_attn.norm.weight"))
            inner = re.sub(r"^model\.(language_model\.)?", "model.language_model.", key)
            tensors[inner] = tensor.float() if is_wide else tensor
        tensors["model.visual.pos_embed.weight"] = torch.ones(4, 4)
        tensors["mtp.fc.weight"] = torch.ones(4, 4)

    models.edit_tensors(folder, change)
