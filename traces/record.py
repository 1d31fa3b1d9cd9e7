"""Records the traces in this folder on a Hopper GPU, and draws the picture of one Llama layer."""

from pathlib import Path

import graphpdl as gp

FOLDER = Path(__file__).parent
# Several layers, so that one in the middle has neighbours to overlap with.
PIPELINES = {"rmsnorm_gemm": {}, "llama": {"layers": 3}, "moe_block": {"layers": 3}}
MIDDLE_LAYER = slice(6, 11)


def main() -> None:
    for name, dims in PIPELINES.items():
        trace = gp.trace(gp.load(name, dims), tokens=1)
        trace.save(FOLDER / f"{name}.json")
        print(trace, end="\n\n")
    gp.Trace.load(FOLDER / "llama.json").draw(FOLDER / "llama.png", MIDDLE_LAYER)


if __name__ == "__main__":
    main()
