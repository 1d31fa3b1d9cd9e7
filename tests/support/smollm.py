"""Real weights for tests: SmolLM2-135M-Instruct, whole or cut down to a few layers."""

import json
import os
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def whole() -> Path:
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))


def first_layers() -> Path:
    """A checkpoint with at least 3 layers and 4096 tokens.

    A machine with no network names one in GRAPHPDL_TEST_MODEL; running this file writes it.
    """
    folder = os.environ.get("GRAPHPDL_TEST_MODEL")
    return Path(folder) if folder else whole()


def cut_down(folder: Path, layers: int = 3, tokens: int = 4096) -> None:
    source = whole()
    tensors = {
        key: tensor[:tokens].clone() if key == "model.embed_tokens.weight" else tensor
        for key, tensor in load_file(source / "model.safetensors").items()
        if not key.startswith("model.layers.") or int(key.split(".")[2]) < layers
    }
    config = json.loads((source / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "vocab_size": tokens}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    cut_down(Path(sys.argv[1]))
