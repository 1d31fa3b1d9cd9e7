from hypothesis import given, settings
from hypothesis import strategies as st

from graphpdl.formats.bf16 import Plain
from graphpdl.formats.fp8 import Fp8
from graphpdl.ops.epilogue import ACTIVATIONS, IDENTITY
from graphpdl.ops.moe import heuristics
from graphpdl.ops.moe.heuristics import Matrices, Routing

seeded = settings(derandomize=True, deadline=None, max_examples=300)
sizes = st.integers(1, 1024).map(lambda size: 16 * size)
activations = st.sampled_from([IDENTITY, ACTIVATIONS["swiglu"], ACTIVATIONS["relu"]])


@seeded
@given(
    sizes,
    sizes,
    st.sampled_from([Fp8, Plain]),
    activations,
    st.integers(1, 512),
    st.integers(1, 32),
)
def test_a_cta_fits_beside_another(rows, columns, format, activation, tokens, top_k):
    routing = Routing(experts=256, ranked=256, top_k=top_k)
    if not heuristics.streams(tokens, routing, expert_bytes=0):
        return
    matrices = Matrices(rows, columns, format, activation, activation is IDENTITY, 0, 0, 0, False)
    config = heuristics.plan_stream(matrices, routing, tokens, sm_count=132)
    assert config.tokens >= tokens
    assert config.ctas >= rows // 16
    largest_down = 112 << 10
    assert not config.is_down or config.shared_bytes <= largest_down
    assert config.shared_bytes + largest_down + 2 * 1024 <= 228 << 10
    registers, down_registers = 32 * config.warps * config.registers, 256 * 112
    assert 0 < registers <= (down_registers if config.is_down else 65536 - down_registers)
    assert config.warps * config.chunk_bytes < config.shared_bytes


@seeded
@given(st.lists(st.integers(0, 400), min_size=1, max_size=40))
def test_the_rows_hold_any_routing_and_grow_with_the_choices(counts):
    routing = Routing(experts=len(counts), ranked=len(counts), top_k=1)
    alignment, rows = heuristics.plan_rows(sum(counts), routing)
    assert sum(-(-count // alignment) * alignment for count in counts) <= rows
    assert rows <= sum(counts) + 128 * len(counts)
