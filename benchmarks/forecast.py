"""How many of a token's experts `moe`'s `prefetch_from` guesses in a published model, on a CPU.

The guess applies a layer's router to the layer's input, as it is before attention.
"""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 512


def hit_rate(earlier: torch.Tensor, x: torch.Tensor, router: torch.Tensor, top_k: int) -> float:
    """`router` includes the norm's gain."""
    guessed, chosen = ((each.float() @ router.T).topk(top_k).indices for each in (earlier, x))
    return (guessed[..., None] == chosen[..., None, :]).any(-1).float().mean().item()


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = Path(__file__).with_name("alice.txt").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    seen: dict[torch.nn.Module, torch.Tensor] = {}
    for layer in model.model.layers:
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.register_forward_pre_hook(lambda norm, args: seen.update({norm: args[0]}))
    model(ids[:, :TOKENS], logits_to_keep=1)

    rates, top_k = [], model.config.num_experts_per_tok
    for layer in model.model.layers:
        norm, (router,) = layer.post_attention_layernorm, layer.block_sparse_moe.router.parameters()
        rates.append(hit_rate(seen[layer.input_layernorm], seen[norm], router * norm.weight, top_k))
    print(
        f"{MODEL}, top {top_k} of {len(router)}: {sum(rates) / len(rates):.0%} are guessed; "
        f"{min(rates):.0%} to {max(rates):.0%} by layer"
    )


if __name__ == "__main__":
    with torch.no_grad():
        main()
