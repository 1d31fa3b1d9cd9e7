"""Paged latent caches, and an oracle in float64 that expands every key and value."""

import math

import torch
from support.ops import bf16

import graphpdl as gp

SMALL = {"heads": 3, "rank": 80, "rope": 16, "key": 32, "value": 48}
DEEPSEEK = {"heads": 16, "rank": 512, "rope": 64, "key": 128, "value": 128}


class Scene:
    """Sequences with shuffled pages. Slots that hold no token hold NaN.

    A call names each row's sequence. With `ragged` it passes `query_starts`, and those ascend.
    """

    def __init__(self, device, lengths, sizes=SMALL, page=16, room=0, spare=0, ragged=False):
        self.device, self.page, self.ragged = device, page, ragged
        self.heads, self.rank, self.rope, self.key, self.value = (sizes[name] for name in SMALL)
        counts = [max(room, length + 1) // page + 1 for length in lengths]
        places = torch.arange(max(counts))  # A short sequence's table repeats its last page.
        owned = torch.randperm(sum(counts) + spare)[: sum(counts)].int().split(counts)
        self.tables = torch.stack([pages[places.clamp(max=len(pages) - 1)] for pages in owned])
        shape = sum(counts) + spare, page, self.rank + self.rope
        self.cache = torch.full(shape, math.nan, dtype=torch.bfloat16)
        for table, length in zip(self.tables, lengths, strict=True):
            at = torch.arange(length)
            self.cache[table[at // page], at % page] = bf16(length, shape[2])
        self.kv_up = bf16(self.heads * (self.key + self.value), self.rank) / self.rank**0.5

    def rows(self, count):
        """q and kv, as the two ends of a wider tensor."""
        widths = [self.heads * (self.key + self.rope), self.rank + self.rope]
        return bf16(count, sum(widths)).split(widths, dim=1)

    def arguments(self, q, kv, sequences, positions, **options):
        tables = self.tables if self.ragged else self.tables[sequences]
        given = {"q": q, "kv": kv, "positions": torch.tensor(positions), "block_tables": tables}
        if self.ragged:
            numbers = torch.arange(len(self.tables) + 1)
            given["query_starts"] = torch.searchsorted(torch.tensor(sequences), numbers)
        given |= {"kv_cache": self.cache.clone(), "heads": self.heads} | options
        moved = {k: v.to(self.device) if torch.is_tensor(v) else v for k, v in given.items()}
        return {"kv_up": gp.Weight(self.kv_up.to(self.device))} | moved

    def run(self, *rows, **options):
        arguments = self.arguments(*rows, **options)
        with gp.pdl(True):
            return gp.ops.latent_attention(**arguments).cpu(), arguments["kv_cache"].cpu()

    def written(self, kv, sequences, positions, gain, rope):
        """The cache after the call."""
        cache, positions = self.cache.clone(), torch.tensor(positions)
        latents, keys = kv.double().split([self.rank, self.rope], dim=1)
        if gain is not None:
            latents = latents / (latents.square().mean(1, keepdim=True) + 1e-6).sqrt() * gain
        entries = torch.cat([latents, turned(keys[:, None], positions, **rope)[:, 0]], dim=1)
        real = positions >= 0
        pages = self.tables[sequences, positions.clamp(min=0) // self.page]
        cache[pages[real], positions[real] % self.page] = entries[real].bfloat16()
        return cache

    def attended(self, q, cache, sequences, positions, scale, rope):
        sequences, positions = torch.tensor(sequences), torch.tensor(positions)
        plain, turning = q.double().unflatten(1, (self.heads, -1)).split([self.key, self.rope], 2)
        queries = torch.cat([plain, turned(turning, positions, **rope)], dim=2).to(self.device)
        y = torch.zeros(len(q), self.heads * self.value, dtype=torch.float64)
        up = self.kv_up.to(self.device).double()
        for sequence in sequences[positions >= 0].unique():
            rows = ((sequences == sequence) & (positions >= 0)).nonzero()[:, 0]
            entries = cache[self.tables[sequence]].flatten(0, 1)[: positions[rows].max() + 1]
            latents, shared = entries.to(self.device).double().split([self.rank, self.rope], 1)
            made = (latents @ up.T).unflatten(1, (self.heads, -1))
            keys = torch.cat([made[..., : self.key], shared[:, None].expand(-1, self.heads, -1)], 2)
            scores = torch.einsum("rhd,thd->hrt", queries[rows], keys)
            scores *= (self.key + self.rope) ** -0.5 if scale is None else scale
            later = torch.arange(len(entries)) > positions[rows, None]
            shares = scores.masked_fill_(later.to(self.device), -math.inf).softmax(-1)
            y[rows] = torch.einsum("hrt,thd->rhd", shares, made[..., self.key :]).flatten(1).cpu()
        return y

    def assert_agrees(self, sequences, positions, **options):
        rope = {name: value for name, value in options.items() if name.startswith("rope_")}
        q, kv = self.rows(len(positions))
        y, cache = self.run(q, kv, sequences, positions, **options)
        expected = self.written(kv, sequences, positions, options.get("kv_norm"), rope)
        # A float32 angle is off by up to position × 2⁻²³ radians.
        slack = 1e-5 + 8 * max(0, *positions) * 2**-23
        torch.testing.assert_close(cache, expected, rtol=2**-7, atol=slack, equal_nan=True)
        right = self.attended(q, expected, sequences, positions, options.get("scale"), rope)
        # Queries or keys, shares, partials, latents or values, and results are rounded to bf16.
        errors, sizes = (y - right).norm(dim=1), right.norm(dim=1)
        wrong = (~(errors <= 2**-7 * sizes)).nonzero().flatten()
        assert not len(wrong), (
            f"rows {wrong[:12].tolist()} are off by {(errors / sizes)[wrong[:12]]}"
        )


def turned(
    heads,
    positions,
    rope_theta=1e4,
    rope_frequencies=None,
    rope_interleaved=False,
    rope_magnitude=1.0,
):
    """float64 [rows, heads, columns], rotated by a complex product."""
    half = heads.shape[-1] // 2
    if rope_frequencies is None:
        rope_frequencies = rope_theta ** (-torch.arange(half, dtype=torch.float64) / half)
    turn = rope_magnitude * torch.exp(1j * positions[:, None, None] * rope_frequencies.double())
    if rope_interleaved:
        return torch.view_as_real(torch.complex(heads[..., ::2], heads[..., 1::2]) * turn).flatten(
            2
        )
    result = torch.complex(heads[..., :half], heads[..., half:]) * turn
    return torch.cat([result.real, result.imag], dim=-1)
