"""A transformers Llama with a static cache, accelerated and wrapped. Runs on a CPU too."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import graphpdl as gp

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
config = LlamaConfig(
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    vocab_size=128,
)
model = LlamaForCausalLM(config).to(device, torch.bfloat16).eval()
print(gp.accelerate(model, precision="fp8"))
gp.set_pdl(True)


def decode(tokens, cache):
    return model(tokens, past_key_values=cache).logits[:, -1:].argmax(-1)


@torch.inference_mode()
def generate(step, count=8):
    cache = StaticCache(config=config, max_cache_len=32)
    tokens = [decode(torch.tensor([[1, 2, 3]], device=device), cache)]  # The prompt runs eagerly.
    while len(tokens) < count:
        tokens.append(step(tokens[-1], cache))
    return torch.cat(tokens, dim=1)[0].tolist()


eager = generate(decode)
wrapped = generate(gp.wrap(decode, static=["cache"]))
print(f"eager:   {eager}\nwrapped: {wrapped}")
assert wrapped == eager
