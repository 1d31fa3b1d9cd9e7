"""`latent_attention` in torch: the absorbed form, which is MQA over the cache."""

import torch

from graphpdl.ops.attention.reference import attend as attend_to_heads
from graphpdl.ops.attention.rope import rotate
from graphpdl.ops.latent_attention.call import Call, as_attention
from graphpdl.ops.rmsnorm import reference as rmsnorm
from graphpdl.runtime.read_only import data_of


def attend(call: Call) -> torch.Tensor:
    """It rounds to bf16 the cache's entries, the absorbed queries and the heads' mean latents."""
    sizes = [call.nope, call.value]
    key_up, value_up = data_of(call.kv_up).float().unflatten(0, (call.heads, -1)).split(sizes, 1)
    q_nope, q_rope = call.q.unflatten(1, (call.heads, -1)).split([call.nope, call.rope], 2)
    latent, k_rope = call.kv[:, None].split([call.rank, call.rope], 2)
    if call.kv_norm is not None:
        latent = rmsnorm(latent, call.kv_norm, call.eps)
    absorbed = torch.einsum("rhd,hdc->rhc", q_nope.float(), key_up).bfloat16()
    queries = torch.cat([absorbed, _turned(call, q_rope)], 2)
    entry = torch.cat([latent, _turned(call, k_rope)], 2)

    cache, qkv = call.kv_cache[:, :, None], torch.cat([queries, entry, entry], 1).flatten(1)
    means = attend_to_heads(as_attention(call, qkv, cache, cache, write_cache=True))
    latents = means.unflatten(1, (call.heads, -1))[..., : call.rank]
    return torch.einsum("rhc,hdc->rhd", latents.float(), value_up).flatten(1).bfloat16()


def _turned(call: Call, heads: torch.Tensor) -> torch.Tensor:
    if call.rope_frequencies is None:
        frequencies = call.formula.frequencies(call.rope, heads.device)
    else:
        frequencies = data_of(call.rope_frequencies)
    angles = call.positions[:, None].float() * frequencies
    cos, sin = angles.cos() * call.rope_magnitude, angles.sin() * call.rope_magnitude
    return rotate(heads.float(), cos, sin, call.rope_interleaved).bfloat16()
