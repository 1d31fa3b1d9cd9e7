"""`graphpdl generate`: text from a published model."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import graphpdl as gp
from graphpdl.cli import common, job
from graphpdl.cli.common import stderr
from graphpdl.errors import ArgumentError

if TYPE_CHECKING:
    from graphpdl.models.decoder import Decoder
    from graphpdl.models.text import Codec


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a hub name.")],
    prompts: Annotated[
        list[str], Option("--prompt", metavar="TEXT", help="What to answer. Repeat for a batch.")
    ],
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    chat: Annotated[bool, Option(help="Use the model's chat template, if it has one.")] = True,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens in an answer.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, Option(min=0, help="Draw from this many tokens; 0 for all.")] = 0,
    top_p: Annotated[float, Option(min=0, max=1, help="Draw from this much probability.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes the draws repeatable.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="One more stop token. Repeat for more.")
    ] = None,
    precision: Annotated[str, Option(help="fp8, bf16, or auto for the checkpoint's.")] = "auto",
    max_context: Annotated[int, Option(min=1, help="The cache's length, in tokens.")] = 4096,
    pipeline: Annotated[
        str | None, Option(metavar="FILE", help="A pipeline in place of the shipped one.")
    ] = None,
    pdl: common.PdlOption = True,
    device: common.DeviceOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Answer prompts with a model, one graph replay for each token."""
    from graphpdl.models import files
    from graphpdl.models.text import Codec

    codec = Codec(files.folder_of(model, files.SMALL_FILES))
    encoded = [_encode(codec, prompt, system, chat) for prompt in prompts]
    more_stops = [_stop_token(codec, text) for text in stop or ()]
    longest = max(map(len, encoded))
    if (needed := longest + max_new_tokens) > max_context:
        raise ArgumentError(
            f"a prompt has {longest} tokens and --max-new-tokens is {max_new_tokens}, but the "
            f"cache holds {max_context}; ask for fewer, or pass --max-context {needed}"
        )
    wanted = model, precision, len(prompts), max_context, pipeline, job.join(device)
    with common.progress("Loading weights") as report:
        decoder = gp.Decoder.from_pretrained(*wanted, device=device, progress=report)
    ends = {*decoder.stop, *more_stops}
    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    run = partial(decoder.generate, encoded, max_new_tokens, seed=seed, stop=ends, **options)
    streaming = len(prompts) == 1 and not as_json
    with gp.pdl(pdl), nullcontext() if streaming else common.progress("Generating"):
        results = _streamed(run, codec, ends) if streaming else run()
    if not job.is_first():
        return

    answers = [
        {
            "prompt": prompt,
            "text": codec.decode([token for token in ids if token not in ends]),
            "ids": ids,
            "stopped": ids[-1] in ends,
        }
        for prompt, ids in zip(prompts, results, strict=True)
    ]
    speed = _speed(decoder)
    if as_json:
        facts = {"model": model, "device": str(decoder.device), "precision": precision, "pdl": pdl}
        common.print_json({**facts, "ranks": job.size(), "answers": answers, **speed})
        return
    if not streaming:
        _write("\n".join("> {prompt}\n{text}\n".format(**answer) for answer in answers))
    if not all(answer["stopped"] for answer in answers):
        stderr.print(f"Cut off at --max-new-tokens {max_new_tokens}.")
    stderr.print(_in_words(speed))


def _encode(codec: Codec, prompt: str, system: str | None, chat: bool) -> list[int]:
    if chat and codec.template is not None:
        opening = [] if system is None else [{"role": "system", "content": system}]
        return codec.encode_chat([*opening, {"role": "user", "content": prompt}])
    if system is not None:
        raise ArgumentError("--system needs a chat template, and none is in use; leave it out")
    if not (ids := codec.encode(prompt)):
        raise ArgumentError(f"--prompt {prompt!r} has no tokens; give it some text")
    return ids


def _stop_token(codec: Codec, text: str) -> int:
    ids = codec.encode(text, special=False)
    if len(ids) != 1:
        raise ArgumentError(f"--stop {text!r} is {len(ids)} tokens; expected text that is one")
    return ids[0]


def _streamed(run: Callable[..., list[list[int]]], codec: Codec, ends: set[int]) -> list[list[int]]:
    text = codec.stream()

    def show(_index: int, token: int) -> None:
        if token not in ends:
            _write(text.add(token))

    results = run(on_token=show)
    _write(text.rest() + "\n")
    return results


def _write(text: str) -> None:
    """A model may write any character, whatever the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _speed(decoder: Decoder) -> dict[str, Any]:
    from graphpdl.measure.ceiling import read_ceiling

    usage = decoder.usage
    ceiling = read_ceiling(decoder.device) if usage.bytes_read else None
    return {
        **asdict(usage),
        "replayed": decoder.device.type == "cuda",
        "tokens_per_second": usage.new_tokens / usage.decode_seconds,
        "ceiling_bytes_per_second": ceiling,
        "ceiling_share": ceiling and usage.bytes_read / usage.decode_seconds / ceiling,
    }


def _in_words(speed: dict[str, Any]) -> str:
    line = "{new_tokens} new tokens at {tokens_per_second:,.1f} a second"
    if speed["ceiling_share"] is not None:
        line += ", {ceiling_share:.0%} of the read ceiling"
    line += "; {prompt_tokens} prompt tokens in {prompt_seconds:.2f} s"
    if speed["replayed"]:
        line += "; {prepare_seconds:.1f} s to compile and capture"
    else:
        line += "; on the CPU, with nothing replayed"
    return line.format(**speed)
