"""Launches every kernel in its main variants, on ragged sizes, with ids and counts out of range.

Usage: every_kernel.py GROUP, or a planted fault's name. Sizes are small, since racecheck is slow.
"""

import sys
from functools import partial

import torch

import graphpdl as gp
from graphpdl.formats.fp8 import Fp8
from graphpdl.formats.weight import packed_of
from graphpdl.measure import ceiling
from graphpdl.measure.check import racing, trial
from graphpdl.measure.trace import record
from graphpdl.ops import gemm
from graphpdl.ops.declaration import DECLARED, KERNEL_OPS, noise
from graphpdl.ops.dispatch import steered
from graphpdl.ops.gemm.quantize import quantize_rows
from graphpdl.ops.linear.joined import joined_linear
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.jit.program import Geometry

WILD = [-1, -(2**31), 2**31 - 1, 8]
FP8, BF16 = gp.Weight.quantize, gp.Weight

# Bodies of a kernel of 64 threads, whose y has 8 values.
FAULTS = {
    "overrun": "y[threadIdx.x] = 0;",
    "race": """__shared__ volatile float s[64];
        s[threadIdx.x] = y[0];
        y[threadIdx.x % 8] = s[63 - threadIdx.x];""",
    "wrong_mask": "if (threadIdx.x <= 16) __syncwarp(__float_as_uint(y[0]) | 0xffff), y[1] = 1;",
}


def ids(count, below, dtype=torch.int32):
    """Valid ones, with wild ones at every third place."""
    values = torch.randint(below, (count,), dtype=dtype)
    values[1::3] = torch.tensor(WILD * count, dtype=dtype)[: len(values[1::3])]
    return values


def row_scaled(matrix):
    return gp.Weight(matrix.to(torch.float8_e4m3fn), torch.rand(len(matrix), 1))


def linear(make, tokens, rows, columns, tiling=None, fused=True):
    options = {
        "bias": gp.Weight(noise(rows)),
        "norm": gp.Weight(noise(columns)),
        "activation": "swiglu",
        "residual": noise(tokens, rows // 2),
    }
    x, weight = noise(tokens, columns), make(noise(rows, columns))
    knob = "tiling" if tokens <= 32 else "tiles"
    with steered({knob: tiling}) as offered:
        gp.ops.linear(x, weight, **options if fused else {})
    assert tiling is None or tiling in offered[knob], offered


def joined(make, tokens, heights, **options):
    weights = [make(noise(rows, 592)) for rows in heights]
    biases = [None, *(noise(rows) for rows in heights[1:])]
    joined_linear(noise(tokens, 592), weights, biases, gp.Weight(noise(592)), **options)


def dense(make, tokens, rows, columns, sm_count):
    """With few SMs, a small product has a large one's tiles, and several for each block."""
    weight = make(noise(rows, columns))
    operand, _ = quantize_rows(noise(tokens, columns), type(packed_of(weight)))
    gemm.dense(operand, weight, scheduling=Scheduling(sm_count=sm_count))


def row_major_operand(*shape):
    return Fp8(noise(*shape).to(torch.float8_e4m3fn), torch.rand(*shape[:-1], shape[-1] // 128))


def contiguous():
    groups = torch.tensor([7, *WILD], dtype=torch.int32).repeat_interleave(128)[:560].contiguous()
    gemm.contiguous(row_major_operand(560, 256), FP8(noise(8, 200, 256)), groups, 128)


def masked():
    operand, weight = row_major_operand(8, 70, 256), FP8(noise(8, 200, 256))
    gemm.masked(operand, weight, ids(8, 71), 16, noise(8, 70, 200))


def padded(by_sums, dtype):
    operand, weight = row_major_operand(560, 256), FP8(noise(8, 200, 256))
    out = noise(560, 200).to(dtype)
    if by_sums:
        gemm.prefix_sums(operand, weight, ids(8, 560), 192, None, out)
    else:
        groups = ids(9, 8).repeat_interleave(64)[:560]
        gemm.contiguous(operand, weight, groups, 64, writes_padding=True, out=out)


def attention(rows, blocks, heads=6, size=64, normed=False, dtype=torch.bfloat16, **options):
    tables = ids(rows * blocks, 8).view(rows, blocks)
    positions = ids(rows, 16 * blocks)
    positions[0] = 16 * blocks - 1
    if rows > 2:  # The first row attends to what the third writes.
        tables[0, 0], positions[2] = 0, 5
        tables[2] = tables[0]
    caches = [noise(8, 16, 2, size).to(dtype) for _ in range(2)]
    gain = gp.Weight(noise(size)) if normed else None
    qkv = noise(rows, (heads + 4) * size)
    gp.ops.attention(qkv, *caches, positions, tables, q_norm=gain, k_norm=gain, **options)


def prefill(rows, blocks, starts, dtype=torch.bfloat16, size=64, window=None, page=16):
    """With 512 tokens a CTA goes round its rings, and with 768 several share a unit."""
    sequences = len(starts) - 1
    tables, positions = ids(sequences * blocks, 8).view(-1, blocks), ids(rows, page * blocks)
    positions[0] = page * blocks - 1
    caches = [noise(8, page, 2, size).to(dtype) for _ in range(2)]
    starts = torch.tensor(starts, dtype=torch.int32)
    gp.ops.attention(noise(rows, (6 + 4) * size), *caches, positions, tables, starts, window)


def latent_attention(rows, blocks, starts=None, heads=3, pages=8, rank=80, rope=16):
    """With 300 rows in few sequences there are prompts, whose pages mirror a small cache's."""
    sequences = len(starts) - 1 if starts else rows
    tables, positions = ids(sequences * blocks, 8).view(-1, blocks), ids(rows, 16 * blocks)
    positions[0] = 16 * blocks - 1
    gp.ops.latent_attention(
        noise(rows, heads * (48 + rope)),
        noise(rows, rank + rope),
        noise(pages, 16, rank + rope),
        positions,
        tables,
        starts and torch.tensor(starts, dtype=torch.int32),
        kv_up=gp.Weight(noise(heads * 112, rank)),
        heads=heads,
        kv_norm=gp.Weight(noise(rank)),
    )


def experts(make, tokens, routed, hidden=208, **options):
    x = noise(tokens, hidden)
    gate_up, down = make(noise(8, 288, hidden)), make(noise(8, hidden, 144))
    if routed:
        options = {"top_k": 2, "norm": noise(hidden), "residual": x} | options
        gp.ops.moe(x, gp.Weight(noise(8, hidden)), gate_up, down, **options)
    else:
        routing = {"ids": ids(2 * tokens, 8).view(tokens, 2), "weights": torch.rand(tokens, 2)}
        gp.ops.moe(x, None, gate_up, down, **routing)


def sample(vocab, top):
    """Wild ids, settings and tokens, in rows that end where their tensors do."""
    logits, history = noise(4, vocab), ids(4 * 2100, vocab).view(4, -1)
    lists = {"prompt_ids": history, "output_ids": history[:, -7:].long()}
    bitmask = ids(4 * -(-vocab // 32), 2**31).view(4, -1)
    for allowed in (logits > 0, bitmask):
        options = {"repetition_penalty": 1.2, "allowed": allowed, "seed": 0, **lists}
        gp.ops.sample(logits, torch.arange(4.0), ids(4, vocab), 0.5, **options)
    gp.ops.logprobs(logits, ids(4, vocab), top)


def examples(name):
    for arguments in KERNEL_OPS[name].example_calls(torch.get_default_device()):
        DECLARED[name](**arguments)


def measuring():
    device, two_blocks = torch.get_default_device(), Geometry((2, 1, 1), (512, 1, 1))
    word = torch.zeros(1, dtype=torch.int32)
    for program in (ceiling.STREAMING_READ, ceiling.EVICTING_READ):
        program.launch(device, two_blocks, {"vectors": noise(9001, 8), "count": 9001, "sink": word})
    record._CLOCK_STEP.launch(device, Geometry((1, 1, 1), (1, 1, 1)), {"smallest_ns": word})
    live, poisoned, stash = (noise(1002)[1:] for _ in range(3))
    spans = torch.tensor([[*(t.data_ptr() for t in (live, poisoned, stash)), live.nbytes]])
    racing.SLOW_PRODUCER.launch(device, two_blocks, {"spans": spans, "count": 1, "written": word})
    for program in (trial.HOLDER, trial.WITNESS):
        program.launch(device, Geometry((1, 1, 1), (1, 1, 1)), [torch.zeros(2, dtype=torch.int32)])


GROUPS = {
    "linear": [
        partial(linear, FP8, 1, 1000, 592, "split 1 fold 2 groups 1"),
        partial(linear, BF16, 3, 72, 1168, "split 1 fold 1 groups 1", fused=False),
        partial(linear, FP8, 1, 2200, 592, "split 1 fold 4 groups 1", fused=False),
        partial(linear, row_scaled, 32, 136, 2064, "split 1 fold 1 groups 2"),
    ],
    "linear_clusters": [
        partial(linear, FP8, 19, 1000, 592),
        partial(linear, BF16, 1, 1000, 592, "split 2 fold 1 groups 1"),
        partial(linear, FP8, 8, 1100, 592, "split 6 fold 1 groups 1"),
        partial(linear, BF16, 19, 136, 592, "split 4 fold 1 groups 1 packed"),
    ],
    "portable_linear": [
        partial(linear, partial(gp.Weight.quantize, format=format), *sizes)
        for format, *sizes in [
            ("int4", 1, 9002, 2368),
            ("mxfp4", 13, 74, 9056),
            ("lossless", 2, 1002, 6176),
            ("lossless", 40, 138, 1056),
        ]
    ],
    "joined_linear": [
        partial(joined, row_scaled, 3, (192, 64, 40)),
        partial(joined, FP8, 1, (200, 200), activation="swiglu", norm_offset=1.0),
        partial(joined, BF16, 19, (64, 72), centered=True),
    ],
    "gemm": [
        partial(linear, FP8, 70, 1000, 592),
        partial(linear, BF16, 70, 1000, 592),
        partial(dense, FP8, 250, 200, 1424, sm_count=1),
    ],
    "gemm_clusters": [
        partial(linear, FP8, 150, 448, 1424, "128x224 paired"),
        partial(dense, FP8, 64, 32, 8208, sm_count=8),
        partial(dense, BF16, 500, 40, 720, sm_count=2),
        partial(dense, FP8, 500, 256, 720, sm_count=2),
    ],
    "gemm_groups": [
        contiguous,
        masked,
        partial(padded, True, torch.bfloat16),
        partial(padded, False, torch.float32),
    ],
    "prefill": [
        partial(prefill, 70, 48, [0, 50, 50, 51, 68], size=80),
        partial(prefill, 100, 8, [1, 100], page=64),
        partial(prefill, 9, 32, [0, 5, 2, *WILD], torch.float8_e4m3fn, window=450),
    ],
    "attention": [
        partial(attention, 7, 3),
        partial(attention, 70, 2),
        partial(attention, 1, 3, heads=20, size=256),
        partial(attention, 1, 75, size=128, normed=True),
        partial(attention, 7, 6),
    ],
    "attention_split_rows": [
        partial(attention, 3, 700, size=16),
        partial(attention, 40, 120, size=16, dtype=torch.float8_e4m3fn),
        partial(attention, 70, 100, size=16, window=1200),
    ],
    "latent_attention": [
        partial(latent_attention, 1, 75),
        partial(latent_attention, 2, 12, heads=2, rank=512, rope=64),
        partial(latent_attention, 7, 20, heads=40),
        partial(latent_attention, 140, 14, heads=40, rank=512, rope=64),
        partial(latent_attention, 9, 20, [0, 5, 2, *WILD]),
        partial(latent_attention, 300, 12, [1, 280, 280, 281, 298]),
        partial(latent_attention, 150, 12, [0, 150], pages=12),
    ],
    "few_experts": [
        partial(experts, FP8, 1, routed=True, hidden=1168),
        partial(experts, FP8, 3, routed=False),
        partial(experts, BF16, 3, routed=True, scoring="sigmoid", groups=4, top_groups=2),
        partial(experts, BF16, 3, routed=False),
    ],
    "many_experts": [
        partial(experts, FP8, 100, routed=True, hidden=1168),
        partial(experts, BF16, 100, routed=False),
        partial(experts, FP8, 150, routed=True),
        partial(experts, FP8, 150, routed=False),
        partial(experts, BF16, 150, routed=True),
        partial(experts, BF16, 150, routed=False),
    ],
    "most_experts": [partial(experts, FP8, 1060, routed=True)],
    "sample": [partial(sample, 50257, 20), partial(sample, 262152, 32)],
    **{f"{name}_examples": [partial(examples, name)] for name in KERNEL_OPS},
    "measuring": [measuring],
}
HOPPERS_TILINGS = {"linear", "linear_clusters", "gemm", "gemm_clusters", "gemm_groups"}
"""The groups that only Hopper's own kernels can run."""


def plant(fault):
    source = f"namespace graphpdl {{ __global__ void planted(float* y) {{ {FAULTS[fault]} }} }}"
    return gp.Kernel(source, "graphpdl::planted")


if __name__ == "__main__":
    torch.set_default_device("cuda:0")
    torch.manual_seed(0)
    gp.set_pdl(True)
    name = sys.argv[1]
    cases = GROUPS.get(name) or [partial(plant(name).launch, 1, 64, torch.zeros(8))]
    for number, case in enumerate(cases):
        print(f"case {number} of {name}", flush=True)
        case()
        torch.cuda.synchronize()
    print("finished")
