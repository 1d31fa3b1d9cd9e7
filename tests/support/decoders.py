"""Two decoders that owe nothing to transformers' way of writing one."""

import torch
import torch.nn.functional as F
from torch import nn


class Scaled(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.gain = nn.Parameter(1 + torch.randn(size) / 4)

    def forward(self, x):
        wide = x.float()
        power = (wide * wide).sum(-1, keepdim=True) / x.shape[-1]
        return (wide / torch.sqrt(power + 1e-5)).type_as(x) * self.gain


class JoinedBlock(nn.Module):
    """q, k and v in one weight, gate and up in another, and a cache with positions before heads."""

    def __init__(self, hidden, heads, kv_heads, rows, context):
        super().__init__()
        self.counts, self.size = [heads, kv_heads, kv_heads], hidden // heads
        self.first, self.second = Scaled(hidden), Scaled(hidden)
        self.qkv = nn.Linear(hidden, sum(self.counts) * self.size, bias=False)
        self.out = nn.Parameter(torch.randn(hidden, hidden) / hidden**0.5)
        self.widen = nn.Linear(hidden, 4 * hidden, bias=False)
        self.narrow = nn.Linear(2 * hidden, hidden, bias=False)
        self.register_buffer("cache", torch.zeros(2, rows, context, kv_heads, self.size))

    def forward(self, x, turns, position, visible):
        def rotate(heads):
            pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns[:, None]).flatten(-2).type_as(heads)

        q, k, v = self.qkv(self.first(x)).unflatten(-1, (-1, self.size)).split(self.counts, 2)
        self.cache[0][:, position] = rotate(k)
        self.cache[1][:, position] = v
        group = self.counts[0] // self.counts[1]
        keys, values = (each.transpose(1, 2).repeat_interleave(group, 1) for each in self.cache)
        mixed = F.scaled_dot_product_attention(rotate(q).transpose(1, 2), keys, values, visible)
        x = x + mixed.transpose(1, 2).flatten(2) @ self.out.T
        gate, up = self.widen(self.second(x)).chunk(2, -1)
        x += self.narrow(gate * torch.sigmoid(gate) * up)
        return x


class JoinedDecoder(nn.Module):
    """Its RoPE multiplies by complex numbers from a table."""

    def __init__(self, rows, layers=2, hidden=256, heads=4, kv_heads=2, vocab=512, context=40):
        super().__init__()
        self.embed = nn.Embedding(vocab, hidden)
        self.blocks = nn.ModuleList(
            JoinedBlock(hidden, heads, kv_heads, rows, context) for _ in range(layers)
        )
        self.last, self.head = Scaled(hidden), nn.Linear(hidden, vocab, bias=False)
        size = hidden // heads
        angles = torch.arange(context)[:, None] * 100 ** -(torch.arange(0, size, 2) / size)
        self.turns = torch.polar(torch.ones_like(angles), angles)
        self.register_buffer("causal", torch.ones(context, context, dtype=torch.bool).tril())

    def forward(self, tokens, position):
        x, turns, visible = self.embed(tokens), self.turns[position], self.causal[position]
        for block in self.blocks:
            x = block(x, turns, position, visible)
        return self.head(self.last(x))


class LayerNormBlock(nn.Module):
    def __init__(self, hidden, heads, rows, context):
        super().__init__()
        self.heads = heads
        self.first, self.second = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.mlp = nn.Sequential(
            nn.Linear(hidden, 4 * hidden), nn.GELU("tanh"), nn.Linear(4 * hidden, hidden)
        )
        self.dropout = nn.Dropout(0.1)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(rows, heads, context, hidden // heads))
        for parameter in (*self.first.parameters(), *self.second.parameters()):
            parameter.data += torch.randn(hidden) / 4

    def forward(self, x, position, visible):
        parts = self.qkv(self.first(x)).chunk(3, -1)
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in parts)
        self.keys[:, :, position] = k
        self.values[:, :, position] = v
        mixed = F.scaled_dot_product_attention(q, self.keys, self.values, attn_mask=visible)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).reshape(x.shape)))
        return x + self.dropout(self.mlp(self.second(x)))


class LayerNormDecoder(nn.Module):
    """LayerNorm, GELU, biases, learned positions and a tied head, as in GPT-2."""

    def __init__(self, rows, layers=2, hidden=192, heads=3, vocab=509, context=40):
        super().__init__()
        self.embed, self.places = nn.Embedding(vocab, hidden), nn.Embedding(context, hidden)
        self.blocks = nn.ModuleList(
            LayerNormBlock(hidden, heads, rows, context) for _ in range(layers)
        )
        self.last = nn.LayerNorm(hidden)

    def forward(self, tokens, position):
        x = self.embed(tokens) + self.places(position)
        visible = torch.arange(len(self.places.weight), device=x.device) <= position[:, None]
        for block in self.blocks:
            x = block(x, position, visible)
        return F.linear(self.last(x), self.embed.weight)
