"""Decode with an unmodified transformers model and a static cache, as one graph per token."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import graphpdl as gp

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.2,
)
model = LlamaForCausalLM(config).to(device).eval()


@torch.inference_mode()
def generate(decode, prompt, count):
    cache = StaticCache(config=config, max_cache_len=64)
    output = model(torch.tensor([prompt], device=device), past_key_values=cache)
    tokens = []
    for _ in range(count):
        tokens.append(output.logits[:, -1:].argmax(-1))
        output = decode(tokens[-1], past_key_values=cache)
    return torch.cat(tokens, dim=1)[0].tolist()


# The cache is used in place. It counts positions on the device, so replays advance it.
step = gp.wrap(model, static=["past_key_values"])

wrapped = generate(step, [1, 17, 42], count=12)
assert wrapped == generate(model, [1, 17, 42], count=12)
print("the same tokens with and without wrap:", wrapped)
