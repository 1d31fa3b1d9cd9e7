"""Tiny seeded checkpoints, and transformers as the oracle for them."""

import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

import graphpdl as gp

FP8 = torch.float8_e4m3fn
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
VOCAB = 512
AS_CLOSE = 1.25
# Neither q, k nor the gate ends on a block of 128 rows.
SIZES = {
    "hidden_size": 192,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
    "initializer_range": 0.08,
    "eos_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
TINY = {
    "llama": {"rope_parameters": {**LLAMA3_ROPE, "rope_theta": 500.0}, "rms_norm_eps": 1e-3},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32, "num_attention_heads": 8},
}


BUILT_DEFAULTS = {"gemma4": {"hidden_size_per_layer_input": 0}, "glm4_moe": {"head_dim": 128}}
"""What replaces those defaults of a family's class that are refused."""


def config_class(family):
    """Of a shipped family's text model."""
    kind = next((k for k in (f"{family}_text", family) if k in CONFIG_MAPPING), None)
    return CONFIG_MAPPING[kind] if kind else pytest.skip(f"this transformers has no {family}")


def seeded(config, device="cpu"):
    """A bf16 model whose gains and biases are not the ones and zeros that hide a mistake."""
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.requires_grad_(False).parameters():
        if parameter.dim() == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
    return model.eval()


def tiny(folder, kind="llama", dtype=torch.bfloat16, **saving):
    config = AutoConfig.for_model(kind, **SIZES | TINY[kind])
    seeded(config).to(dtype).save_pretrained(folder, **saving)
    return folder


def oracle(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def opened(folder, precision="auto", device="cpu", **options):
    return gp.Decoder.from_pretrained(folder, precision, max_context=512, device=device, **options)


def logits_of(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0].float().cpu()


def distance(logits, exact):
    return ((logits.float().cpu() - exact).norm() / exact.norm()).item()


def assert_as_close(decoder, exact_model, bf16_model, ids, chunks, rows=slice(None), most=math.inf):
    """As close to transformers' float32 as its own bf16, which has to be nearer than `most`."""
    exact = logits_of(exact_model, ids)[rows]
    theirs = distance(logits_of(bf16_model, ids)[rows], exact)
    assert theirs < most, "transformers is so far off that the bound would be too loose"
    with gp.pdl(True):
        found = {chunk: distance(decoder.logits(ids, chunk).cpu()[rows], exact) for chunk in chunks}
    assert all(each < AS_CLOSE * theirs for each in found.values()), (found, theirs)


def tokens(count, vocab=VOCAB):
    return torch.randint(vocab, (count,)).tolist()


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept))


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file, metadata={"format": "pt"})


def compressed(**weights):
    group = {"weights": {"type": "float", "num_bits": 8, "symmetric": True, **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
    }


def modelopt(algorithm):
    cache = {"dynamic": False, "num_bits": 8, "type": "float"}
    return {"quant_method": "modelopt", "quant_algo": algorithm, "kv_cache_scheme": cache}


# For each: the config, the scales' suffix, the rows and columns under one, and how they are stored.
CONVENTIONS = {
    "block": (BLOCKS, "_scale_inv", (128, 128), lambda s: s),
    "block, bf16": (BLOCKS, "_scale_inv", (128, 128), lambda s: s.bfloat16()),
    "block, ue8m0": (BLOCKS, "_scale_inv", (128, 128), lambda s: s.to(torch.float8_e8m0fnu)),
    "block, bytes": (BLOCKS, "_scale_inv", (128, 128), lambda s: (s.log2() + 127).byte()),
    "tensor": (compressed(strategy="tensor"), "_scale", (999, 999), lambda s: s.reshape(())),
    "channel": (compressed(strategy="channel"), "_scale", (1, 999), lambda s: s.bfloat16()),
    "compressed block": (compressed(strategy="block"), "_scale", (128, 128), lambda s: s),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "_scale", (1, 999), lambda s: s),
    "modelopt": (modelopt("FP8"), "_scale", (999, 999), lambda s: s.reshape(())),
    "modelopt channel": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "_scale", (1, 999), torch.flatten),
    "modelopt block": (modelopt("fp8_pb_wo"), "_scale", (128, 128), lambda s: s[:, None, :, None]),
}


def quantise(folder, convention, skip="nothing"):
    """Rewrite the checkpoint in FP8, with scales that differ. Returns what its tensors mean."""
    config, suffix, (height, width), stored = CONVENTIONS[convention]
    meant = {}

    def change(tensors):
        for key, matrix in list(tensors.items()):
            meant[key] = matrix.float()
            if re.search(r"(proj|mqa|proj_qkv|proj_z|w[123])\.weight$", key) and skip not in key:
                rows, columns = (torch.arange(size) for size in matrix.shape)
                grid = (rows[-1] // height + 1, columns[-1] // width + 1)
                scales = 2.0 ** torch.randint(-9, -4, grid)
                spread = scales[rows[:, None] // height, columns // width]
                tensors[key], tensors[key + suffix] = (matrix / spread).to(FP8), stored(scales)
                meant[key] = tensors[key].float() * spread

    edit_tensors(folder, change)
    edit_config(folder, quantization_config=config)
    return meant
