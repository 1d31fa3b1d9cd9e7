"""Whole decode steps, against their own eager runs in bf16 and in float32."""

import copy

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from packaging.version import Version
from support import smollm
from support.backend import (
    PROMPT,
    STEPS,
    compare,
    compiled,
    decoded,
    error,
    fusions,
    reasons,
    seeded,
    typical_error,
)
from support.decoders import JoinedDecoder, LayerNormDecoder

import graphpdl as gp

LAYERS = 2
SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.06,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    "qwen3": lambda: transformers.Qwen3Config(**SIZES),
    "mistral": lambda: transformers.MistralConfig(**SIZES, sliding_window=None),
    "gemma3": lambda: transformers.Gemma3TextConfig(**SIZES, layer_types=["full_attention"] * 2),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(**SIZES, **EXPERTS, norm_topk_prob=True),
}
UNTRACEABLE = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.17"),
    reason="on a CPU, Dynamo cannot trace this transformers' grouped experts",
)
ENDS = {"embedding": 1, "linear norm": 1}
LLAMA = {
    "linear norm 3 weights": LAYERS,
    "attention RoPE cache write mask": LAYERS,
    "linear norm 2 weights swiglu": LAYERS,
    "linear residual": 2 * LAYERS,
}
QK_NORMS = {
    "linear norm 3 weights": LAYERS,
    "attention q norm k norm RoPE cache write mask": LAYERS,
}
FUSIONS = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen3": QK_NORMS | {"linear norm 2 weights swiglu": LAYERS, "linear residual": 2 * LAYERS},
    "qwen3_moe": QK_NORMS | {"linear residual": LAYERS, "moe norm router swiglu residual": LAYERS},
    "gemma3": QK_NORMS
    | {"linear norm 2 weights geglu": LAYERS}
    | dict.fromkeys(("linear", "rmsnorm", "add"), 2 * LAYERS),
}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=UNTRACEABLE if "moe" in name else ()) for name in CONFIGS]
)
def test_transformers_models_are_fused_as_their_pipelines_are(family, rows, without_inductor):
    explanation = compare(seeded(CONFIGS[family](), "cpu"), rows)
    assert fusions(explanation) == ENDS | FUSIONS[family], explanation


@pytest.mark.parametrize(
    "implementation", ["batched_mm", pytest.param("grouped_mm", marks=UNTRACEABLE)]
)
def test_experts_are_found_however_they_are_multiplied(implementation, without_inductor):
    model = seeded(CONFIGS["qwen3_moe"](), "cpu", experts_implementation=implementation)
    assert fusions(compare(model, 2)) == ENDS | FUSIONS["qwen3_moe"]


@pytest.mark.parametrize("family", ["mistral", "gemma3"])
def test_a_cache_that_slides_gives_the_same_results(family, without_inductor):
    config = CONFIGS[family]()
    config.sliding_window = PROMPT + 1
    if family == "gemma3":
        config.layer_types = ["sliding_attention", "full_attention"]
    counts = fusions(compare(seeded(config, "cpu"), 1))
    assert sum(count for name, count in counts.items() if "2 weights" in name) >= LAYERS


@pytest.mark.parametrize("precision", ["bf16", "fp8", "int4"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_an_accelerated_model_is_fused_alike(family, precision, without_inductor):
    model = seeded(CONFIGS[family](), "cpu")
    gp.accelerate(model, precision)
    tokens = torch.randint(400, (2, PROMPT + STEPS))
    with gp.explain() as explanation:
        found = decoded(model, tokens, compiled)
    assert typical_error(found, decoded(model, tokens)) < (0.15 if precision == "fp8" else 0.05)
    assert fusions(explanation) == ENDS | FUSIONS[family], explanation


def test_the_weights_stay_where_and_what_they_are(without_inductor):
    model = seeded(CONFIGS["llama"](), "cpu")
    before = {name: (each.data_ptr(), each.clone()) for name, each in model.state_dict().items()}
    compare(model, 1)
    assert list(model.state_dict()) == list(before)
    for name, each in model.state_dict().items():
        assert each.data_ptr() == before[name][0]
        assert each.equal(before[name][1])


OTHERS = {
    JoinedDecoder: {
        "embedding": 1,
        "linear norm": LAYERS + 1,
        "attention RoPE cache write mask": LAYERS,
        "linear norm swiglu": LAYERS,
        "linear residual": 2 * LAYERS,
    },
    LayerNormDecoder: {
        "embedding": 2,
        "add": 1,
        "linear norm bias": LAYERS,
        "attention cache write mask": LAYERS,
        "linear norm bias gelu_tanh": LAYERS,
        "linear bias residual": 2 * LAYERS,
        "linear norm": 1,
    },
}


@torch.no_grad()
def compare_other(kind, rows, device, prepare=compiled):
    def run(model, dtype, prepare=lambda step: step):
        model = copy.deepcopy(model).to(device, dtype)
        if kind is JoinedDecoder:
            model.turns = model.turns.to(device)
        step, positions = prepare(model), torch.arange(tokens.shape[1], device=device)
        return torch.cat([step(tokens[:, [i]], positions[[i]]) for i in range(tokens.shape[1])], 1)

    model, tokens = kind(rows).bfloat16().eval(), torch.randint(400, (rows, 6), device=device)
    exact, eager = run(model, torch.float32), run(model, torch.bfloat16)
    with gp.explain() as explanation:
        found = run(model, torch.bfloat16, prepare)
    assert error(found, exact) < 1.5 * error(eager, exact) < 0.1
    return explanation


@pytest.mark.parametrize("kind", OTHERS)
def test_decoders_in_other_styles_are_fused(kind, without_inductor):
    explanation = compare_other(kind, 1, "cpu")
    assert fusions(explanation) == OTHERS[kind], explanation
    torch.compiler.reset()
    batched = fusions(compare_other(kind, 3, "cpu"))
    assert set(OTHERS[kind]) - set(batched) <= {"add"}


@pytest.mark.slow
def test_inductor_compiles_what_is_left():
    assert fusions(compare(seeded(CONFIGS["gemma3"](), "cpu"), 2)) == ENDS | FUSIONS["gemma3"]


@pytest.mark.slow
def test_the_real_smollm2(without_inductor):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm.whole(), dtype=torch.bfloat16)
    layers = model.config.num_hidden_layers
    expected = {name: count // LAYERS * layers for name, count in LLAMA.items()}
    assert fusions(compare(model, 1)) == ENDS | expected


@pytest.mark.slow
@pytest.mark.parametrize("accelerated", [False, True])
def test_the_real_gpt2(accelerated, without_inductor):
    folder = snapshot_download(
        "openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"]
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    if accelerated:
        gp.accelerate(model, "bf16")
    explanation = compare(model, 1)
    assert fusions(explanation)["attention cache write mask"] == 12
    if accelerated:
        assert fusions(explanation)["linear norm bias gelu_tanh"] == 12
    else:
        assert "does not lie in memory as [outputs, inputs]" in reasons(explanation)


@pytest.mark.gpu
class TestOnAGpu:
    @staticmethod
    def wrapped(step):
        return gp.wrap(compiled(step))

    @pytest.mark.parametrize(
        ("family", "rows"), [("llama", 1), ("qwen3", 3), ("gemma3", 1), ("qwen3_moe", 2)]
    )
    def test_transformers_models_replay(self, family, rows):
        with gp.pdl(True):
            explanation = compare(seeded(CONFIGS[family](), "cuda"), rows, self.wrapped)
        assert fusions(explanation) == ENDS | FUSIONS[family], explanation

    @pytest.mark.parametrize("kind", OTHERS)
    def test_decoders_in_other_styles_replay(self, kind):
        with gp.pdl(True):
            explanation = compare_other(kind, 1, "cuda", self.wrapped)
        assert fusions(explanation) == OTHERS[kind], explanation

    def test_the_real_smollm2_replays(self):
        folder = smollm.first_layers()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        with gp.pdl(True):
            counts = fusions(compare(model.cuda(), 2, self.wrapped))
        assert set(counts) == {*ENDS, *LLAMA}
