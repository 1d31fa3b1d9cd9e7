"""`graphpdl generate`: text from a published model."""

from __future__ import annotations

import functools
import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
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

_WORDS = {"true": True, "false": False, "null": None, "none": None}


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a hub name.")],
    prompts: Annotated[
        list[str] | None,
        Option("--prompt", metavar="TEXT", help="What to answer. Repeat for a batch."),
    ] = None,
    prompt_file: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A prompt in UTF-8. Repeat for a batch.")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    chat: Annotated[bool, Option(help="Use the model's chat template, if it has one.")] = True,
    template_var: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="For the chat template, as in enable_thinking=false."),
    ] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens in an answer.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, Option(min=0, help="Draw from this many tokens; 0 for all.")] = 0,
    top_p: Annotated[float, Option(min=0, max=1, help="Draw from this much probability.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes the draws repeatable.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Text that ends an answer. Repeat for more.")
    ] = None,
    special_tokens: Annotated[
        bool, Option(help="Keep them in the text, to see gpt-oss's channels for example.")
    ] = False,
    revision: Annotated[
        str | None, Option(metavar="NAME", help="A branch, tag or commit on the hub.")
    ] = None,
    precision: Annotated[
        str, Option(help="fp8, bf16, lossless, int4, mxfp4, or auto for the checkpoint's.")
    ] = "auto",
    kv_cache: common.KvCacheOption = "auto",
    max_context: Annotated[int, Option(min=1, help="The cache's length, in tokens.")] = 4096,
    pipeline: Annotated[
        str | None, Option(metavar="FILE", help="A pipeline in place of the shipped one.")
    ] = None,
    pdl: common.PdlOption = True,
    device: common.DeviceOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Answer prompts with a model, one graph replay for each token."""
    from graphpdl.models.decoder import for_one_call
    from graphpdl.models.files import ModelFiles
    from graphpdl.models.text import Answer, Codec

    prompts = [*(prompts or []), *map(_read_prompt, prompt_file or [])]
    if not prompts:
        raise ArgumentError("there is nothing to answer; give --prompt or --prompt-file")
    given = common.assignments("--template-var", template_var, "enable_thinking=false")
    variables = {name: _value(text) for name, text in given.items()}
    files = ModelFiles(model, revision)
    codec = Codec(files.tokenizer, special_tokens)
    chat = chat and codec.template is not None
    encoded = [_encode(codec, prompt, system, variables, chat) for prompt in prompts]
    stop_ids, stop_texts = _stops(codec, stop or [])
    longest = max(map(len, encoded))
    if (needed := longest + max_new_tokens) > max_context:
        raise ArgumentError(
            f"a prompt has {longest} tokens and --max-new-tokens is {max_new_tokens}, but the "
            f"cache holds {max_context}; ask for fewer, or pass --max-context {needed}"
        )
    wanted = files, precision, len(prompts), max_context, pipeline, job.join(device)
    with common.progress("Loading weights") as report:
        decoder = gp.Decoder.from_pretrained(
            *wanted, device=device, progress=report, kv_cache=kv_cache
        )
    ends = {*decoder.stop, *stop_ids}
    texts = [Answer(codec, stop_texts, follows=() if chat else ids) for ids in encoded]
    streaming = len(prompts) == 1 and not as_json

    def show(text: str) -> None:
        if streaming:
            print(text, end="", flush=True)

    @functools.cache  # So that it acts once, at the first token.
    def end_prefill() -> None:
        bar.close()
        if not streaming:
            bar.enter_context(common.progress("Generating"))

    def has_stopped(index: int, token: int) -> bool:
        end_prefill()
        if token not in ends:
            show(texts[index].add(token))
        return texts[index].stopped

    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    with gp.pdl(pdl), ExitStack() as bar:
        options["progress"] = bar.enter_context(common.progress("Prefill"))
        results = for_one_call(decoder).generate(
            encoded, max_new_tokens, seed=seed, stop=ends, until=has_stopped, **options
        )
    for text in texts:
        show(text.end() + "\n")
    if not job.is_first():
        return

    answers = [
        {
            "prompt": prompt,
            "text": text.text,
            "ids": ids,
            "stopped": text.stopped or ids[-1] in ends,
        }
        for prompt, text, ids in zip(prompts, texts, results, strict=True)
    ]
    speed = _speed(decoder, len(prompts))
    if as_json:
        facts = {"model": model, "device": str(decoder.device), "precision": precision, "pdl": pdl}
        facts |= {"kv_cache": kv_cache, "ranks": job.size()}
        common.print_json({**facts, "answers": answers, **speed})
        return
    if not streaming:
        print("\n\n".join("> {prompt}\n{text}".format(**answer) for answer in answers), flush=True)
    if not all(answer["stopped"] for answer in answers):
        stderr.print(f"Cut off at --max-new-tokens {max_new_tokens}.")
    stderr.print(_in_words(speed))


def _read_prompt(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"--prompt-file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"--prompt-file {path} is not UTF-8; save it as that") from None
    if not text.strip() or "\0" in text:
        raise ArgumentError(f"--prompt-file {path} is empty or has NUL bytes; expected UTF-8 text")
    return text


def _value(text: str) -> Any:
    """JSON, or else the text. `False` is no text, since a template would take that for true."""
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else json.loads(text)
    except (ValueError, RecursionError):
        return text


def _encode(
    codec: Codec, prompt: str, system: str | None, variables: dict[str, Any], chat: bool
) -> list[int]:
    if chat:
        opening = [] if system is None else [{"role": "system", "content": system}]
        return codec.encode_chat([*opening, {"role": "user", "content": prompt}], **variables)
    if system is not None or variables:
        option = "--template-var" if variables else "--system"
        raise ArgumentError(f"{option} needs a chat template, and none is in use; leave it out")
    if not (ids := codec.encode(prompt)):
        raise ArgumentError(f"--prompt {prompt!r} has no tokens; give it some text")
    return ids


def _stops(codec: Codec, stops: list[str]) -> tuple[list[int], list[str]]:
    """Ids and strings. Special tokens need not reach the text, so they are matched by id."""
    texts = [stop for stop in stops if stop not in codec.special]
    for text in texts:
        if not text:
            raise ArgumentError("--stop is empty; give it some text")
        if inside := [token for token in codec.special if token in text]:
            raise ArgumentError(
                f"--stop {text!r} holds the special token {inside[0]!r}, which is matched by its "
                "id; give that token alone"
            )
    return [codec.special[stop] for stop in stops if stop in codec.special], texts


def _speed(decoder: Decoder, prompts: int) -> dict[str, Any]:
    from graphpdl.measure.ceiling import read_ceiling

    usage = decoder.usage
    ceiling = read_ceiling(decoder.device) if usage.bytes_read else None
    # Prefill does most of the first step's work, so that step would flatter the rate.
    later_seconds = usage.prompt_seconds + usage.decode_seconds - usage.first_token_seconds
    rate = (usage.new_tokens - prompts) / later_seconds or prompts / usage.first_token_seconds
    return {
        **asdict(usage),
        "replayed": decoder.device.type == "cuda",
        "tokens_per_second": rate,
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
