"""Paged caches for attention's tests, and an oracle in float64."""

import math

import torch
from support.ops import bf16

import graphpdl as gp

FP8 = torch.float8_e4m3fn

LAYOUTS = {
    "token-major": lambda caches: caches,
    "head-major": lambda caches: caches.transpose(2, 3).contiguous().transpose(2, 3),
    "packed": lambda caches: caches.permute(1, 3, 2, 0, 4).contiguous().permute(3, 0, 2, 1, 4),
}
"""Of [2, blocks, block size, kv heads, head size]. In the last, each value follows its key."""


class Scene:
    """Sequences with shuffled pages. Slots that hold no token hold NaN.

    A call names each row's sequence. With `ragged` it passes `query_starts`, and those ascend.
    """

    def __init__(
        self,
        device,
        lengths,
        heads=8,
        kv_heads=2,
        size=64,
        page=16,
        room=0,
        dtype=torch.bfloat16,
        layout="token-major",
        ragged=False,
    ):
        self.heads, self.kv_heads, self.size, self.page = heads, kv_heads, size, page
        self.device, self.layout, self.ragged = device, layout, ragged
        counts = [max(room, length + 1) // page + 1 for length in lengths]
        places = torch.arange(max(counts))  # A short sequence's table repeats its last page.
        owned = torch.randperm(sum(counts)).int().split(counts)
        self.tables = torch.stack([pages[places.clamp(max=len(pages) - 1)] for pages in owned])
        caches = torch.full((2, sum(counts), page, kv_heads, size), math.nan, dtype=torch.bfloat16)
        for table, length in zip(self.tables, lengths, strict=True):
            at = torch.arange(length)
            caches[:, table[at // page], at % page] = bf16(2, length, kv_heads, size)
        self.caches = caches.to(dtype)

    def qkv(self, rows, write_cache=True):
        return bf16(rows, (self.heads + 2 * self.kv_heads * write_cache) * self.size)

    def forget(self, sequence, count):
        """Fill a sequence's first slots with NaN."""
        caches, at = self.caches.bfloat16(), torch.arange(count)
        caches[:, self.tables[sequence, at // self.page], at % self.page] = math.nan
        self.caches = caches.to(self.caches.dtype)

    def run(self, qkv, sequences, positions, **options):
        caches = LAYOUTS[self.layout](self.caches.to(self.device, copy=True))
        tables = self.tables[sequences]
        if self.ragged:
            numbers, tables = torch.arange(len(self.tables) + 1), self.tables
            options = {
                "query_starts": torch.searchsorted(torch.tensor(sequences), numbers)
            } | options
        options = {k: v.to(self.device) if torch.is_tensor(v) else v for k, v in options.items()}
        rest = [tensor.to(self.device) for tensor in (torch.tensor(positions), tables)]
        y = gp.ops.attention(qkv.to(self.device), *caches, *rest, **options)
        return y.cpu(), caches.contiguous().cpu()

    def written(self, qkv, sequences, positions, k_norm, scales, rope, v_norm=False):
        """The caches after the call, in float64."""
        caches = self.caches.double()
        for row, (sequence, position) in enumerate(zip(sequences, positions, strict=True)):
            if position >= 0:
                k, v = qkv[row].view(-1, self.size)[self.heads :].chunk(2)
                v = turned(v, 1, 0) if v_norm else v
                fresh = torch.stack([turned(k, k_norm, position, **rope), v]).double() / scales
                fresh = fresh.clamp(-448, 448).to(FP8) if self.caches.dtype == FP8 else fresh
                page = self.tables[sequence, position // self.page]
                caches[:, page, position % self.page] = fresh.double()
        return caches

    def attended(
        self,
        qkv,
        caches,
        sequences,
        positions,
        q_norm,
        scale,
        window,
        rope,
        soft_cap=None,
        sinks=None,
    ):
        """One row at a time, over float64 caches."""
        y = torch.zeros(len(qkv), self.heads * self.size, dtype=torch.float64)
        ends = dict(sorted(zip(sequences, positions, strict=True)))
        pages = {each: self.tables[each, : end // self.page + 1] for each, end in ends.items()}
        contexts = {each: caches[:, own].flatten(1, 2) for each, own in pages.items()}
        for row, (sequence, position) in enumerate(zip(sequences, positions, strict=True)):
            if position < 0:
                continue
            q = turned(qkv[row].view(-1, self.size)[: self.heads], q_norm, position, **rope)
            oldest = max(position + 1 - window, 0) if window else 0
            keys, values = contexts[sequence][:, oldest : position + 1].transpose(1, 2)
            scores = q.double().view(self.kv_heads, -1, self.size) @ keys.mT
            scores = scores * (scale or self.size**-0.5)
            if soft_cap:
                scores = soft_cap * (scores / soft_cap).tanh()
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(self.kv_heads, -1, 1)], dim=-1)
            y[row] = (scores.softmax(-1)[..., : values.shape[1]] @ values).flatten()
        return y

    def laid_out(self, qkv, gated, k_equals_v):
        """`qkv` as the op takes it, what that stands for, and what multiplies the result."""
        q, kv = qkv.tensor_split([self.heads * self.size], dim=1)
        kv = kv.chunk(2, dim=1)[0] if k_equals_v else kv
        plain = torch.cat([q, kv, kv], dim=1) if k_equals_v else qkv
        if not gated:
            return torch.cat([q, kv], dim=1), plain, 1
        gates = 3 * bf16(*q.shape)
        pairs = torch.cat([each.unflatten(1, (-1, self.size)) for each in (q, gates)], dim=2)
        return torch.cat([pairs.flatten(1), kv], dim=1), plain, gates.double().sigmoid()

    def assert_agrees(self, sequences, positions, **options):
        rope = dict(options)
        names = "q_norm", "k_norm", "scale", "window", "k_scale", "v_scale"
        q_norm, k_norm, scale, window, *scales = (rope.pop(name, None) for name in names)
        ones = torch.ones(self.kv_heads, 1, dtype=torch.float64)
        scales = torch.stack([ones if s is None else ones * s.view(-1, 1) for s in scales])
        qkv = self.qkv(len(positions), writes := rope.pop("write_cache", True))
        names = "soft_cap", "sinks", "v_norm", "gated", "k_equals_v"
        soft_cap, sinks, v_norm, *layout = (rope.pop(name, None) for name in names)
        given, qkv, gates = self.laid_out(qkv, *layout)
        y, caches = self.run(given, sequences, positions, **options)

        expected = self.caches.double()
        if writes:
            expected = self.written(qkv, sequences, positions, k_norm, scales, rope, v_norm)
        # A float32 angle is off by up to position × 2⁻²³ radians, and a value may then round the
        # other way. One step of e4m3 is 2⁻³ of a value, and at least 2⁻⁹.
        slack = 1e-5 + 4 * max(positions) * 2**-23
        is_fp8 = caches.dtype == FP8
        rtol, atol = (2**-3, 2**-9 + slack / scales.min()) if is_fp8 else (2**-7, slack)
        caches = caches.double()
        torch.testing.assert_close(caches, expected, rtol=rtol, atol=atol, equal_nan=True)
        if is_fp8:  # So that happens seldom, and the result must follow what was stored.
            changed = (caches - expected).abs() > 0
            assert changed.sum() <= 4 + len(qkv) * self.kv_heads * self.size / 50
            expected = caches

        read = expected * scales[:, None, None]
        right = gates * self.attended(
            qkv, read, sequences, positions, q_norm, scale, window, rope, soft_cap, sinks
        )
        # Shares and results are rounded to bf16 (2⁻⁹ each), and a query may round the other way.
        errors, sizes = (y - right).norm(dim=1), right.norm(dim=1)
        wrong = (~(errors <= 2**-7 * sizes)).nonzero().flatten()[:12]
        assert not len(wrong), f"rows {wrong.tolist()} are off by {(errors / sizes)[wrong]}"


def turned(
    heads,
    gain,
    position,
    rope=True,
    rope_theta=1e4,
    rope_factor=1.0,
    rope_original_context=8192,
    rope_frequencies=None,
    rope_columns=None,
    rope_magnitude=1.0,
    rope_interleaved=False,
):
    """Normalised, and rotated by a complex product."""
    heads, half = heads.double().clone(), (rope_columns or heads.shape[-1]) // 2
    if gain is not None:
        heads = heads / (heads.square().mean(-1, keepdim=True) + 1e-6).sqrt() * gain
    if rope_frequencies is None:
        plain = rope_theta ** (-torch.arange(half, dtype=torch.float64) / half)
        blend = ((rope_original_context * plain / math.tau - 1) / 3).clamp(0, 1)
        rope_frequencies = plain * (blend + (1 - blend) / rope_factor)
    turn = torch.exp(1j * position * rope * rope_frequencies.double())
    low = torch.arange(half) * (2 if rope_interleaved else 1)
    high = low + (1 if rope_interleaved else half)
    result = torch.complex(heads[:, low], heads[:, high]) * turn * rope_magnitude
    heads[:, low], heads[:, high] = result.real, result.imag
    return heads.bfloat16()
