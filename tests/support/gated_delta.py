"""A gated delta layer with its states, and its formulas in float64."""

import itertools
import math

import torch
from support.ops import ROUNDING, Guarded, bf16, exact
from torch.nn.functional import conv1d, silu, softplus

import graphpdl as gp

_TYPICAL, _WORST = 2 * ROUNDING, 12 * ROUNDING
"""Three roundings lie on every path, and the chunked form has five more. The norm magnifies them
in the odd row whose terms cancel."""


def relative_errors(actual, expected):
    """Of each item of the first dimension."""
    return (exact(actual) - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


def assert_near(actual, expected, what=""):
    errors = relative_errors(actual, expected)
    assert errors.max() < _WORST, f"{what}: {errors}"
    assert errors.mean() < _TYPICAL * (1 + 2 / len(errors) ** 0.5), f"{what}: {errors}"


class Layer:
    """The states start as NaN. It remembers each slot's tokens, and checks calls against them."""

    def __init__(self, device, key_heads=2, group=2, sizes=(32, 48), width=4, hidden=0, slots=4):
        self.device, self.key_heads, self.sizes, self.hidden = device, key_heads, sizes, hidden
        self.heads = heads = key_heads * group
        self.channels = 2 * key_heads * sizes[0] + heads * sizes[1]
        self.conv_state = bf16(slots, width, self.channels, device=device).fill_(math.nan)
        self.state = torch.full((slots, heads, *sizes), math.nan, device=device)
        constants = {
            "conv": 0.3 + bf16(self.channels, width, scale=0.3),
            "a_log": torch.linspace(-6, 1, heads),  # Memories of hundreds of tokens, and of one.
            "dt_bias": torch.randn(heads),
            "norm": 1 + bf16(sizes[1], scale=0.3),
        }
        if hidden:
            constants["ab_weight"] = bf16(2 * heads, hidden, scale=hidden**-0.5)
            constants["ab_norm"] = 1 + bf16(hidden, scale=0.3)
        self.constants = {name: gp.Weight(each.to(device)) for name, each in constants.items()}
        self._histories = {}

    def inputs(self, rows):
        """With a common part, so that keys overlap, and no query's result is near zero."""
        columns = self.channels + self.heads * self.sizes[1]
        qkvz = bf16(rows, columns) + (torch.arange(columns) % 2 * 0.7).bfloat16()
        ab = bf16(rows, self.hidden, scale=3) if self.hidden else bf16(rows, 2 * self.heads)
        return qkvz.to(self.device), ab.to(self.device)

    def call(self, qkvz, ab, positions, slots, starts=None, dtype=torch.int64, **options):
        indices = (
            torch.tensor(each, dtype=dtype, device=self.device) if isinstance(each, list) else each
            for each in (positions, slots, starts)
        )
        states = self.conv_state, self.state
        return gp.ops.gated_delta(qkvz, ab, *states, *indices, **self.constants | options)

    def check(self, positions, slots, starts=None, owners=None, **options):
        """Runs fresh inputs. `owners` has each row's slot or None, if `starts` is not plain."""
        if owners is None and starts is not None:
            lengths = (end - begin for begin, end in itertools.pairwise(starts))
            owners = [slot for slot, n in zip(slots, lengths, strict=True) for _ in range(n)]
        qkvz, ab = self.inputs(len(positions))
        before = [self.conv_state.clone(), self.state.clone()]
        guarded = Guarded((len(qkvz), self.heads * self.sizes[1]), self.device, gap=8)
        y = self.call(qkvz, ab, positions, slots, starts, out=guarded.out, **options)
        assert guarded.intact()

        runs, padding = {}, torch.ones(len(y), dtype=torch.bool)
        for row, (position, slot) in enumerate(zip(positions, owners or slots, strict=True)):
            if position >= 0 and slot is not None and slot in range(len(self.state)):
                runs.setdefault(slot, []).append(row)
                padding[row] = False
        assert not y.cpu()[padding].any()
        for slot in range(len(self.state)):
            if slot in runs:
                rows = runs[slot]
                self._check_run(slot, positions[rows[0]], qkvz[rows], ab[rows], y[rows], options)
            else:
                for old, new in zip(before, (self.conv_state, self.state), strict=True):
                    assert torch.equal(old[slot].view(torch.int16), new[slot].view(torch.int16))
        return y

    def _check_run(self, slot, position, qkvz, ab, y, options):
        history = self._histories[slot] if position else []
        assert sum(len(part) for part, _ in history) == position
        self._histories[slot] = history = [*history, (exact(qkvz), exact(ab))]
        wholes = map(torch.cat, zip(*history, strict=True))
        expected, state = self.formulas(*wholes, options.get("eps", 1e-6))
        assert_near(y, expected[position:], f"slot {slot}, from position {position}")
        assert_near(self.state[slot], state, f"slot {slot}, the state of each head")

    def formulas(self, qkvz, ab, eps=1e-6):
        """A whole sequence's results, and its last state."""
        given = {name: exact(each) for name, each in self.constants.items()}
        if "ab_norm" in given:
            ab = ab / (ab.square().mean(1, keepdim=True) + eps).sqrt() * given["ab_norm"]
        a, b = (ab @ given["ab_weight"].T if self.hidden else ab).chunk(2, dim=1)
        decays = (-given["a_log"].exp() * softplus(a + given["dt_bias"])).exp()
        (key_size, size), tokens, taps = self.sizes, len(qkvz), given["conv"][:, None]
        qkv, z = qkvz[:, : self.channels], qkvz[:, self.channels :]
        qkv = silu(conv1d(qkv.T, taps, padding=taps.shape[2] - 1, groups=len(taps))).T[:tokens]
        qk = qkv[:, : -z.shape[1]].reshape(tokens, 2, self.key_heads, key_size, 1)
        qk = qk / (qk.square().sum(3, keepdim=True) + 1e-6).sqrt()
        qk = qk.repeat_interleave(self.heads // self.key_heads, dim=2)
        values = qkv[:, -z.shape[1] :].reshape(tokens, self.heads, 1, size)
        state, read = torch.zeros(self.heads, key_size, size, dtype=torch.float64), []
        for (q, k), v, decay, beta in zip(qk, values, decays, b.sigmoid(), strict=True):
            state = decay.view(-1, 1, 1) * state
            state = state + beta.view(-1, 1, 1) * k * (v - k.mT @ state)
            read.append(q.mT @ state / key_size**0.5)
        o = torch.stack(read)
        o = o / (o.square().mean(3, keepdim=True) + eps).sqrt() * given["norm"]
        return o.flatten(1) * silu(z), state
