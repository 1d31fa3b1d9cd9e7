"""Unmodified torch models under `backend="graphpdl"`, at batch 1 on seeded weights.

Usage: compiled.py [SECTION]...
  llama-bf16 llama-fp8 qwen3-bf16 qwen3-fp8    transformers' steps, against their pipelines
  experts-bf16 experts-fp8                     the same for eight layers of Qwen3-30B-A3B
  layernorm                                    a decoder of GPT-2 XL's sizes
  layernorm-inductor layernorm-tuned           the same under Inductor, and with coordinate descent
  start start-inductor                         Llama-3.2-1B's first result, from empty caches
With no name all run, each in a process of its own.
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from decode import CACHE, CONTEXT, Model, report
from timing import by_hand, replay_us
from wrap import LLAMA_3_2_1B

import graphpdl as gp
from graphpdl.graph.wrap import prepare

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.decoders import LayerNormDecoder

QWEN3 = {"vocab_size": 151936, "head_dim": 128}
SIZES = {
    "llama": LLAMA_3_2_1B,
    "qwen3": QWEN3
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True},
    "qwen3_moe": QWEN3
    | {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 8}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "tie_word_embeddings": False}
    | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
}
GPT2_XL = {"layers": 48, "hidden": 1600, "heads": 25, "vocab": 50257, "context": 1024}
PEERS = {
    "inductor": {"triton.enable_pdl": True},
    "tuned": {"triton.enable_pdl": True, "coordinate_descent_tuning": True},
}
_REPLAYS = 16  # In a round, which ends at CONTEXT tokens.


def transformers_step(family: str, precision: str) -> tuple[Callable[[], None], list[torch.Tensor]]:
    """A step from token to token, and the cache's counters."""
    config = transformers.AutoConfig.for_model(family, **SIZES[family])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    cache = transformers.StaticCache(config=config, max_cache_len=CACHE)
    prompt = torch.randint(config.vocab_size, (1, CONTEXT), device="cuda")
    model(prompt, past_key_values=cache)
    if precision == "fp8":
        gp.accelerate(model.model, "fp8")  # As in a pipeline, `lm_head` stays bf16.
    token = prompt[:, -1:].clone()

    def step() -> None:
        token.copy_(model(token, past_key_values=cache).logits[:, -1:].argmax(-1))

    return step, [layer.cumulative_length for layer in cache.layers]


def replay_of(step: Callable[[], None]) -> Callable[[], None]:
    with gp.explain() as explanation:
        wrapped = gp.wrap(torch.compile(step, backend="graphpdl"))
        captured = prepare(wrapped).captured
    print(f"{len(explanation.fused)} calls of ours in {len(captured.view().nodes)} nodes")
    return captured.replay


def advancing_us(replay: Callable[[], None], counters: list[torch.Tensor]) -> float:
    """As `replay_us`, for a step whose context grows."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    rounds = []
    for _ in range(12):
        for counter in counters:
            counter.fill_(CONTEXT - _REPLAYS - 1)
        replay()
        start.record()
        for _ in range(_REPLAYS):
            replay()
        end.record()
        end.synchronize()
        rounds.append(start.elapsed_time(end) * 1e3 / _REPLAYS)
    return statistics.median(rounds[3:])


def against_pipeline(family: str, precision: str) -> None:
    step, counters = transformers_step(family, precision)
    replay = replay_of(step)
    config = transformers.AutoConfig.for_model(family, **SIZES[family]).to_dict()
    theirs = report(Model(f"{family}.yaml, {precision}", family, precision, config))
    ours = advancing_us(replay, counters)
    print(
        f"transformers' {family}, {precision}: {ours:.1f} µs, {ours / theirs:.3f}× its pipeline's"
    )


def layernorm(peer: str | None = None) -> None:
    with torch.device("cuda"):
        model = LayerNormDecoder(1, **GPT2_XL).bfloat16().eval()
        token, position = torch.ones(1, 1, dtype=torch.long), torch.tensor([CONTEXT - 1])

    def step() -> None:
        token.copy_(model(token, position).argmax(-1))

    if peer is None:
        replay = replay_of(step)
    else:
        replay = by_hand(torch.compile(step, options=PEERS[peer]))[0].replay
    print(f"GPT-2 XL's sizes, {peer or 'graphpdl'}: {replay_us(replay):.1f} µs")


def start(backend: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("GRAPHPDL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = os.path.join(folder, name)
        step, _ = transformers_step("llama", "bf16")
        began = time.perf_counter()
        torch.compile(step, backend=backend)()
        torch.cuda.synchronize()
        print(f"first result with {backend}: {time.perf_counter() - began:.1f} s", flush=True)


SECTIONS: dict[str, Callable[[], None]] = {
    **{
        f"{name}-{precision}": functools.partial(against_pipeline, family, precision)
        for name, family in {"llama": "llama", "qwen3": "qwen3", "experts": "qwen3_moe"}.items()
        for precision in ("bf16", "fp8")
    },
    "layernorm": layernorm,
    **{f"layernorm-{peer}": functools.partial(layernorm, peer) for peer in PEERS},
    "start": lambda: start("graphpdl"),
    "start-inductor": lambda: start("inductor"),
}


def main() -> None:
    chosen = sys.argv[1:] or list(SECTIONS)
    if not set(chosen) <= set(SECTIONS):
        sys.exit(__doc__)
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    if len(chosen) > 1:
        sys.exit(max(subprocess.call([sys.executable, __file__, name]) for name in chosen))
    torch.manual_seed(0)
    with torch.no_grad(), gp.pdl(True):
        SECTIONS[chosen[0]]()


if __name__ == "__main__":
    main()
