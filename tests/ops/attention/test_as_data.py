"""Angles, write positions and masks that come as tensors, mostly over a static cache."""

import math

import pytest
import torch
from support.attention import FP8, Scene
from support.ops import bf16, meta

import graphpdl as gp
from graphpdl.errors import ArgumentError
from graphpdl.runtime.jit.program import intercepting


class Batch:
    """A static cache, as transformers lays it out; or with `page`, shuffled pages."""

    def __init__(self, rows, length, heads=8, kv_heads=2, size=64, page=None):
        self.rows, self.length, self.heads, self.size = rows, length, heads, size
        self.page = page or length
        pages = rows * length // self.page
        self.tables = (torch.randperm if page else torch.arange)(pages).view(rows, -1)
        self.caches = bf16(2, pages, kv_heads, self.page, size).transpose(2, 3)
        self.qkv = bf16(rows, (heads + 2 * kv_heads) * size)

    def angles(self, pairs=None, dtype=torch.bfloat16):
        angles = torch.rand(self.rows, pairs or self.size // 2) * math.tau
        return {"rope_cos": angles.cos().to(dtype), "rope_sin": angles.sin().to(dtype)}

    def spoil(self, hidden):
        """Puts NaN where `hidden` [rows, length] says."""
        row, key = hidden.nonzero().T
        self.caches[:, self.tables[row, key // self.page], key % self.page] = math.nan

    def prepared(self, heads, row, gain, at, options):
        heads = heads.double()
        if gain is not None:
            heads = heads / (heads.square().mean(-1, keepdim=True) + 1e-6).sqrt()
            heads = heads * (gain.double() + options.get("norm_offset", 0))
        if "rope_cos" in options:
            turn = options["rope_cos"][row].double() + 1j * options["rope_sin"][row].double()
        else:
            frequencies = 1e4 ** (-torch.arange(0, self.size, 2).double() / self.size)
            turn = torch.exp(1j * at * options.get("rope", True) * frequencies)
        pair = torch.arange(len(turn))
        interleaved = options.get("rope_interleaved")
        real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(turn))
        turned = torch.complex(heads[:, real], heads[:, imaginary]) * turn
        heads[:, real], heads[:, imaginary] = turned.real, turned.imag
        return heads.bfloat16().double()

    def assert_agrees(self, device, positions, **options):
        """With writing all rows in float64, and then attending one row at a time."""
        positions = torch.as_tensor(positions)
        caches = moved(self.caches, device)
        y = gp.ops.attention(
            self.qkv.to(device),
            *caches,
            *(moved(each, device) for each in (positions, self.tables)),
            **{k: moved(v, device) if torch.is_tensor(v) else v for k, v in options.items()},
        )
        y, caches = y.cpu().double(), caches.cpu().double()

        own = options.get("write_positions", positions).tolist()
        heads, expected = self.qkv.view(self.rows, -1, self.size), self.caches.double()
        for row, at in enumerate(own):
            if 0 <= at < self.length:
                k, v = heads[row, self.heads :].chunk(2)
                k = self.prepared(k, row, options.get("k_norm"), at, options)
                page = self.tables[row, at // self.page]
                expected[:, page, at % self.page] = torch.stack([k, v.double()])
        # A value may round the other way; in e4m3 it rounds once more. An angle is a float32.
        rtol, atol = (2**-3, 2**-8) if self.caches.dtype == FP8 else (2**-7, 2**-21 * self.length)
        torch.testing.assert_close(caches, expected, rtol=rtol, atol=atol, equal_nan=True)

        right = torch.zeros_like(y)
        for row, last in enumerate(positions.tolist()):
            age = last - torch.arange(self.length)
            seen = (age >= 0) & (age < options.get("window", 2**30)) & (last < self.length)
            seen &= options["mask"][row] if "mask" in options else True
            keys, values = caches[:, self.tables[row]].flatten(1, 2)[:, seen].transpose(1, 2)
            q = self.prepared(
                heads[row, : self.heads], row, options.get("q_norm"), own[row], options
            )
            scores = q.view(len(keys), -1, self.size) @ keys.mT * self.size**-0.5
            right[row] = (scores.softmax(-1) @ values).flatten()
        errors, sizes = (y - right).norm(dim=1), right.norm(dim=1)
        wrong = (~(errors <= 2**-7 * sizes)).nonzero().flatten()[:12]
        assert not len(wrong), (
            f"rows {wrong.tolist()} at {positions[wrong].tolist()}, which write at "
            f"{[own[row] for row in wrong]}, are off by {errors[wrong]} of {sizes[wrong]}"
        )


def moved(tensor, device):
    """A copy with the same strides."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    memory = tensor.as_strided([count], [1], 0).to(device, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "length"),
    [(25, 25, 64, 1000), (32, 8, 128, 333), (8, 1, 256, 77)],
)
def test_one_row_writes_and_then_attends_wherever_its_slot_is(
    device, heads, kv_heads, size, length
):
    batch = Batch(1, length, heads, kv_heads, size)
    rope = {"rope": False} if heads == kv_heads else batch.angles()
    mask = torch.arange(length)[None] >= 3
    last = length - 1
    slots = [(50, 50), (50, 7), (50, 1), (50, 51), (50, 70), (last, last), (last, 33), (2, 2)]
    slots += [(50, -1), (50, length), (50, 2**32 + 5), (-1, 9), (length, 9), (-1, -1)]
    for position, write in slots:
        writes = torch.tensor([write])
        batch.assert_agrees(device, [position], write_positions=writes, mask=mask, **rope)


@pytest.mark.parametrize(("rows", "length"), [(5, 301), (40, 3000), (600, 37)])
def test_every_row_keeps_to_its_own_angles_slot_and_mask(device, rows, length):
    batch = Batch(rows, length, heads=16, size=128 if rows == 5 else 64)
    positions, writes = torch.randint(length, (2, rows))
    positions[::2] //= 8
    positions[0], positions[1], writes[2], writes[4] = length - 1, -1, length, positions[4]
    mask = torch.rand(rows, length) < 0.6
    mask[0, : length // 2] = mask[3] = False
    batch.spoil(~mask | (torch.arange(length) > positions[:, None]))
    batch.assert_agrees(device, positions, write_positions=writes, mask=mask, **batch.angles())


def test_a_batch_may_share_one_row_of_everything(device):
    batch = Batch(5, 301, heads=16, size=128)
    at, mask = torch.tensor([200]).expand(5), (torch.arange(301) % 7 > 0).expand(5, -1)
    angles = {name: value[:1].expand(5, -1) for name, value in batch.angles().items()}
    batch.assert_agrees(device, at, write_positions=at, mask=mask, **angles)


def test_nan_in_a_rows_own_key_and_value_stays_out_unless_the_row_sees_them(device):
    batch = Batch(5, 301, heads=16, size=128)
    batch.qkv[:, 16 * 128 :] = math.nan
    writes, mask = torch.tensor([100, 101, 90, 80, 3]), torch.ones(5, 301, dtype=torch.bool)
    mask[0, 100] = mask[2, 90] = False
    options = {"write_positions": writes, "mask": mask, "window": 20}
    batch.assert_agrees(device, [100] * 5, **options, **batch.angles())


@pytest.mark.parametrize(("page", "dtype"), [(16, FP8), (5, torch.bfloat16)], ids=str)
def test_a_mask_alone_works_over_pages(device, page, dtype):
    batch = Batch(3, 2400, page=page)
    mask = torch.rand(3, 4800)[:, ::2] < 0.5
    mask[0, :2000] = mask[1, 40] = False
    mask[0, 2399] = True
    batch.spoil(~mask)
    batch.caches = batch.caches.to(dtype)
    batch.assert_agrees(device, [2399, 40, 700], mask=mask.T.contiguous().T)


@pytest.mark.parametrize("rows", [6, 70])
def test_rows_of_one_sequence_see_what_the_others_write(device, rows):
    batch = Batch(rows, 96, page=16)
    batch.tables = batch.tables[:1].repeat(rows, 1)
    writes = torch.arange(rows, dtype=torch.int32) + 20
    positions = writes.flip(0)
    positions[1], positions[2], positions[3] = -1, 95, writes[3]
    batch.assert_agrees(device, positions, write_positions=writes)


def test_interleaved_pairs_turn_by_a_complex_table(device):
    batch = Batch(3, 100, size=128)
    table = torch.view_as_real(torch.exp(1j * torch.rand(3, 64) * math.tau))
    angles = {"rope_cos": table[..., 0], "rope_sin": table[..., 1]}
    batch.assert_agrees(device, [99, 0, 40], rope_interleaved=True, **angles)


def test_interleaved_pairs_turn_by_computed_angles(device):
    gains = {"q_norm": bf16(80) / 4, "k_norm": bf16(80) / 4, "norm_offset": 1.0}
    Batch(3, 100, size=80).assert_agrees(device, [99, 0, 40], rope_interleaved=True, **gains)


@pytest.mark.parametrize(("rows", "interleaved"), [(3, False), (70, False), (3, True)])
def test_narrow_angles_turn_only_a_heads_first_columns(device, rows, interleaved):
    batch = Batch(rows, 100, size=80)
    options = {"rope_interleaved": interleaved, "k_norm": bf16(80)}
    batch.assert_agrees(device, torch.arange(rows) + 30, **options, **batch.angles(16))


def test_a_prompts_norms_take_the_offset_too(device):
    scene = Scene(device, [20], room=40, ragged=True)
    rows, gain = (scene.qkv(3), [0] * 3, [20, 21, 22]), torch.randint(-8, 8, [64]).bfloat16() / 16
    offset = scene.run(*rows, q_norm=gain, k_norm=gain, norm_offset=1.0)
    added = scene.run(*rows, q_norm=gain + 1, k_norm=gain + 1)
    torch.testing.assert_close(offset, added, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.programmatic
def test_wrong_guesses_of_slots_and_masks_change_no_bit():
    batch = Batch(5, 301, heads=16, size=128)
    caches, tables = batch.caches.cuda(), batch.tables.cuda()
    positions = torch.tensor([300, 20, -1, 150, 299], device="cuda")

    def attend(qkv, writes, mask, cos, sin):
        options = {"write_positions": writes, "mask": mask, "rope_cos": cos, "rope_sin": sin}
        return gp.ops.attention(qkv, *caches, positions, tables, **options)

    writes, mask = torch.tensor([7, 20, 3, 151, 299]), torch.rand(5, 301) < 0.5
    arguments = batch.qkv, writes, mask, *batch.angles().values()
    report = gp.check(gp.wrap(attend), *(tensor.cuda() for tensor in arguments))
    assert report.ok, report.findings


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(25, 25, 64), (32, 8, 128), (8, 1, 256)])
def test_static_caches_of_many_lengths_share_a_kernel_and_launch_as_pages_do(heads, kv_heads, size):
    def launch(blocks, page):
        calls, cache = [], meta(2, blocks, kv_heads, page, size).transpose(2, 3)
        at, tables = meta(1, dtype=torch.int64), meta(1, blocks, dtype=torch.int64)
        qkv = meta(1, (heads + 2 * kv_heads) * size)
        with intercepting(calls.append):
            gp.ops.attention(qkv, *cache, at, tables, write_positions=at)
        (call,) = calls
        return call

    assert len({launch(1, length).program for length in (500, 501, 512)}) == 1
    assert launch(1, 4096).geometry == launch(64, 64).geometry


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_sin": None}, "only one of rope_cos and rope_sin"),
        ({"rope_cos": bf16(1, 64)}, r"rope_cos has shape \[1, 64\]; expected \[1, 32\]"),
        ({"rope_cos": bf16(1, 10)}, "for partial RoPE a smaller multiple of 8"),
        ({"rope_sin": bf16(1, 16)}, r"rope_sin has shape \[1, 16\]; expected \[1, 32\]"),
        ({"rope_sin": torch.ones(1, 32)}, "rope_sin is float32; convert it to bfloat16"),
        ({"rope": False}, "rope_cos and rope_sin are used as they are"),
        ({"rope_theta": 5e5}, "rope_cos and rope_sin are used as they are"),
        ({"rope_interleaved": 1}, "rope_interleaved is 1"),
        ({"norm_offset": math.nan}, "norm_offset is nan"),
        ({"write_positions": torch.zeros(2).int()}, r"write_positions has shape \[2\]"),
        ({"write_positions": torch.zeros(1).int(), "write_cache": False}, "write_cache is False"),
        ({"mask": torch.ones(1, 16)}, "mask is float32; convert it to bool"),
        ({"mask": torch.ones(1, 15).bool()}, r"mask has shape \[1, 15\]; expected \[1, 16\]"),
        ({"query_starts": torch.tensor([0, 1])}, "rope_cos does not work with query_starts"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    batch = Batch(1, 16)
    arguments = batch.qkv, *batch.caches, torch.tensor([3]), batch.tables
    with pytest.raises(ArgumentError, match=message):
        gp.ops.attention(*arguments, **batch.angles() | change)
