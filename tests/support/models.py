"""Tiny seeded checkpoints, and transformers as the oracle for them."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB = 512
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


def logits_of(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0].float().cpu()


def distance(logits, exact):
    return ((logits.float().cpu() - exact).norm() / exact.norm()).item()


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
