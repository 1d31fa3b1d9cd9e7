"""Try a pipeline for a model that is not shipped, smollm3.yaml, against transformers."""

import tempfile
from pathlib import Path

import torch
from transformers import SmolLM3Config, SmolLM3ForCausalLM

import graphpdl as gp

PIPELINE = Path(__file__).with_name("smollm3.yaml")

# Large weights, uneven gains and unusual settings, since the defaults would hide a mistake.
torch.manual_seed(0)
config = SmolLM3Config(
    vocab_size=512,
    hidden_size=256,
    intermediate_size=384,
    num_hidden_layers=3,
    no_rope_layers=[1, 0, 1],
    num_attention_heads=4,
    num_key_value_heads=2,
    rope_parameters={"rope_type": "default", "rope_theta": 500.0},
    rms_norm_eps=1e-3,
    initializer_range=0.08,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
model = SmolLM3ForCausalLM(config).requires_grad_(False).eval()
for parameter in model.parameters():
    if parameter.dim() == 1:
        parameter.uniform_(0.5, 1.5)

with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    decoder = gp.Decoder.from_pretrained(folder, max_context=64, pipeline=PIPELINE)

ids = torch.randint(config.vocab_size, (1, 24))
exact = model(ids).logits[0]


def error_of(logits):
    return ((logits.cpu().float() - exact).norm() / exact.norm()).item()


# A right pipeline is about as far from float32 as transformers' own bf16 is.
ours = error_of(decoder.logits(ids[0].tolist()))
theirs = error_of(model.bfloat16()(ids).logits[0])
print(f"error of the logits: {ours:.2%} here, {theirs:.2%} in transformers with bf16")
assert ours < 1.5 * theirs
