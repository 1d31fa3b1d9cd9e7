"""The shipped GEMM pipelines beside their peers.

Usage: gemm_chain.py [ceiling] [peers] [large] [four_bit] [edges]

`peers` (Llama-3.2-1B) and `large` (eight layers of Llama-3.1-8B) need DeepGEMM, which is the wheel
sgl-deep-gemm. It and cuBLASLt run the four bare GEMMs of each layer on the pipeline's own weights;
ours also do the norms, quantisation, SwiGLU and residuals. `four_bit` needs humming-kernels.
"""

import sys
import tempfile
from pathlib import Path

import torch
import yaml
from timing import graph_us, replay_us

import graphpdl as gp
from graphpdl.graph.wrap import prepare
from graphpdl.measure.ceiling import read_ceiling
from graphpdl.pipeline import as_step
from graphpdl.runtime.shipped import PIPELINES

MODELS = {
    "Qwen3-0.6B": {"layers": 28, "hidden": 1024, "q": 2048, "kv": 1024, "width": 3072},
    "Llama-3.2-1B": {},
    "Llama-3.1-8B": {"layers": 32, "hidden": 4096, "q": 4096, "kv": 1024, "width": 14336},
}
GEMMS = ("qkv", "o", "gate_up", "down")


def pipeline_us(pipe: gp.Pipeline, tokens: int, programmatic: bool = True) -> float:
    step, args, kwargs = as_step(pipe, tokens=tokens)
    with gp.pdl(programmatic):
        return replay_us(prepare(step, *args, **kwargs).captured.replay)


def ceiling() -> None:
    rate = read_ceiling(torch.device("cuda", 0))
    print(f"read ceiling {rate / 1e9:.0f} GB/s; gemm_chain at 1 token")
    for name, dims in MODELS.items():
        pipe = gp.load("gemm_chain", dims=dims)
        size = sum(weight.nbytes for weight in pipe.weights.values())
        plain, programmatic = pipeline_us(pipe, 1, False), pipeline_us(pipe, 1)
        print(
            f"  {name:13} {size / 1e6:5.0f} MB  plain {plain:7.1f} µs  programmatic "
            f"{programmatic:7.1f} µs  {size / programmatic * 1e6 / rate:.1%} of the ceiling"
        )


def peers_us(weights: list[gp.Weight], tokens: int) -> tuple[float, float, float]:
    """DeepGEMM with PDL off and on, and cuBLASLt with one scale a tensor."""
    import deep_gemm

    calls = []
    for weight in weights:
        rows, columns = weight.shape
        x = torch.randn(tokens, columns, device="cuda").to(weight.dtype)
        # Transposed, which is the layout that DeepGEMM reads without a copy.
        scales = torch.rand(columns // 128, tokens, device="cuda").T
        y = torch.empty(tokens, rows, dtype=torch.bfloat16, device="cuda")
        calls.append(((x, scales), (weight.data, weight.scales), y))
    one = torch.ones((), device="cuda")

    def deep_gemm_us(pdl: bool) -> float:
        deep_gemm.set_pdl(pdl)
        return graph_us(lambda: [deep_gemm.fp8_fp4_gemm_nt(*c, compiled_dims="nk") for c in calls])

    def cublas() -> None:
        for (x, _), (matrix, _), y in calls:
            torch._scaled_mm(x, matrix.T, one, one, out_dtype=y.dtype, out=y)

    return deep_gemm_us(False), deep_gemm_us(True), graph_us(cublas)


def compare(model: str, layers: int, buckets: list[int]) -> None:
    pipe = gp.load("gemm_chain", dims=MODELS[model] | {"layers": layers, "tokens": buckets})
    weights = [pipe.weights[f"{name}.{i}"] for i in range(pipe.dims["layers"]) for name in GEMMS]
    print(f"gemm_chain at {model}'s sizes, {layers} layers, µs")
    print("  tokens   plain  programmatic  DeepGEMM  with PDL  cuBLASLt  against DeepGEMM with PDL")
    for tokens in buckets:
        plain, ours = pipeline_us(pipe, tokens, False), pipeline_us(pipe, tokens)
        off, on, cublas = peers_us(weights, tokens)
        print(
            f"  {tokens:6} {plain:7.1f} {ours:13.1f} {off:9.1f} {on:9.1f} {cublas:9.1f}"
            f"  {on / ours:.2f}×"
        )


def peers() -> None:
    compare("Llama-3.2-1B", 16, [4, 8, 16, 32, 64])


def large() -> None:
    compare("Llama-3.1-8B", 8, [8, 16, 32, 64, 128, 256])


def loaded(text: str, **options: object) -> gp.Pipeline:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pipeline.yaml")
        path.write_text(text)
        return gp.load(path, **options)


def torch_four_bit_us(weights: list[gp.Weight], tokens: int) -> float:
    """Its bare GEMMs, also with a scale and a zero point for each 128 columns."""
    calls = []
    for weight in weights:
        rows, columns = weight.shape
        x, scales = (
            torch.randn(shape, dtype=torch.bfloat16, device="cuda")
            for shape in ((tokens, columns), (columns // 128, rows, 2))
        )
        calls.append((x, torch._convert_weight_to_int4pack(weight.data, 8), 128, scales))
    return graph_us(lambda: [torch._weight_int4pack_mm(*each) for each in calls])


def humming_layers(weights: list[gp.Weight]) -> list[torch.nn.Module]:
    """The same values, rounded anew in its own format. It turns its own PDL on."""
    from humming.layer import HummingLayer

    layers, format = [], {"dtype": "uint4", "group_size": 128, "has_zero_point": True}
    for weight in weights:
        layer = HummingLayer(*weight.shape, dict(format), torch_dtype=torch.bfloat16).cuda()
        layer.load_from_unquantized(weight.dequantize().bfloat16())
        layer.transform()
        layers.append(layer)
    return layers


def humming_us(layers: list[torch.nn.Module], tokens: int) -> float:
    xs = [torch.randn(tokens, each.shape_k, dtype=torch.bfloat16, device="cuda") for each in layers]
    return graph_us(lambda: [layer(x) for layer, x in zip(layers, xs, strict=True)])


def four_bit() -> None:
    text = PIPELINES["gemm_chain"].read_text().replace("dtype: fp8", "dtype: int4")
    buckets, rate = [1, 4, 8, 16, 32, 64], read_ceiling(torch.device("cuda", 0))
    pipe = loaded(text, dims=MODELS["Llama-3.1-8B"] | {"layers": 8, "tokens": buckets})
    weights = [pipe.weights[f"{name}.{i}"] for i in range(8) for name in GEMMS]
    size = sum(weight.nbytes for weight in weights)
    print(f"gemm_chain at Llama-3.1-8B's sizes in int4, 8 layers, {size / 1e6:.0f} MB, µs")
    print("  tokens   plain  programmatic  of the ceiling   torch  Humming")
    layers = humming_layers(weights)
    for tokens in buckets:
        plain, ours = pipeline_us(pipe, tokens, False), pipeline_us(pipe, tokens)
        share, theirs = size / ours * 1e6 / rate, torch_four_bit_us(weights, tokens)
        print(f"  {tokens:6} {plain:7.1f} {ours:13.1f} {share:15.1%} {theirs:7.1f}", end="")
        print(f" {humming_us(layers, tokens):8.1f}")


def without_prefetch(name: str, pipe: gp.Pipeline) -> gp.Pipeline:
    """The same pipeline on the same weights, with `prefetch_ratio: -1` on every linear."""
    document = yaml.safe_load(PIPELINES[name].read_text())
    for entry in document["steps"]:
        for step in entry.get("steps", [entry]):
            if step["op"] == "linear":
                step["prefetch_ratio"] = -1
    return loaded(yaml.safe_dump(document, sort_keys=False), weights=pipe.weights)


def edges() -> None:
    print("gp.measure at 1 token, µs")
    for name in ("rmsnorm_gemm", "rmsnorm_gemm_stack", "mlp_stack", "gemm_chain"):
        pipe = gp.load(name)
        found, unprefetched = gp.measure(pipe), gp.measure(without_prefetch(name, pipe))
        low, high = found.speedup_interval
        print(
            f"  {name:18} plain {found.plain.median_us:6.1f}  programmatic "
            f"{found.programmatic.median_us:6.1f}  {found.speedup:.3f}× ({low:.3f} to {high:.3f})"
            f"  without prefetch {unprefetched.programmatic.median_us:6.1f}"
        )


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for section in (ceiling, peers, large, four_bit, edges):
        if section.__name__ in sys.argv or len(sys.argv) == 1:
            section()
