"""Text to tokens and back, with a model's own tokenizer and chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from graphpdl.errors import ArgumentError, PipelineError
from graphpdl.models.files import optional_json

# transformers' own tag, which marks the assistant's words for training and prints nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class Codec:
    """The tokenizer in a model's folder."""

    def __init__(self, folder: Path) -> None:
        file = folder / "tokenizer.json"
        try:
            self._tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:  # It raises no narrower kind.
            raise PipelineError(
                f"{file}: cannot be read ({error}); save the model's fast tokenizer there"
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        settings = optional_json(folder / "special_tokens_map.json")
        settings |= optional_json(folder / "tokenizer_config.json")
        self._special = {
            key: token.get("content") if isinstance(token, dict) else token
            for key, token in settings.items()
            if key.endswith("_token") and isinstance(token, dict | str)
        }
        self.template = _template_in(folder, settings)

    def encode(self, text: str, special: bool = True) -> list[int]:
        """With `special`, the tokenizer adds its own tokens, such as the one that begins a text."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ArgumentError(f"{text!r:.80} is not valid UTF-8; expected text") from None
        return self._tokenizer.encode(text, add_special_tokens=special).ids

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The conversation, up to where the assistant speaks."""
        if self.template is None:
            raise ArgumentError("the model has no chat template; give it plain text")
        source = _GENERATION_TAG.sub(r"\1\2with\3", self.template)
        try:
            text = (
                _sandbox()
                .from_string(source)
                .render(messages=messages, add_generation_prompt=True, tools=None, **self._special)
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise PipelineError(
                f"the model's chat template failed: {error}; pass --no-chat to go without it"
            ) from None
        return self.encode(text, special=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def stream(self) -> "TextStream":
        return TextStream(self._tokenizer)


class TextStream:
    """Text as its tokens arrive. A character that spans several is held back until it is whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._stream = tokenizer, DecodeStream(skip_special_tokens=True)
        self._ids: list[int] = []
        self._given = 0

    def add(self, token: int) -> str:
        self._ids.append(token)
        text = self._stream.step(self._tokenizer, token) or ""
        self._given += len(text)
        return text

    def rest(self) -> str:
        """What is still held back."""
        return self._tokenizer.decode(self._ids, skip_special_tokens=True)[self._given :]


def _template_in(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8", errors="replace")
    found = (optional_json(folder / "chat_template.json") or settings).get("chat_template")
    if isinstance(found, list):
        named = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
        found = named.get("default")
    return found if isinstance(found, str) else None


def _sandbox() -> jinja2.Environment:
    """With the settings and helpers that published templates are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = tojson
    sandbox.globals.update(raise_exception=raise_exception, strftime_now=datetime.now().strftime)
    return sandbox
