"""Prompts as tokens, and answers as text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graphpdl.errors import ArgumentError, PipelineError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
_CONTEXT = 8  # Tokens before the one that is decoded. A character spans at most four.
_LONGEST_SEARCHED = 64  # A longer run of byte tokens is searched for stops only at its end.


class Codec:
    """A tokenizer, with our errors."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, keeps_special: bool = False) -> None:
        self._tokenizer, self._skips = tokenizer, not keeps_special
        template = tokenizer.chat_template
        self.template = template.get("default") if isinstance(template, dict) else template
        added = tokenizer.added_tokens_decoder.items()
        self.special = {token.content: number for number, token in added if token.special}
        """The ids of the tokens that an answer's text leaves out, unless it keeps them."""

    def encode(self, text: str) -> list[int]:
        """With the tokenizer's own tokens, such as the one that begins a text."""
        return self._tokenizer.encode(_valid(text), verbose=False)

    def encode_chat(self, messages: Sequence[Mapping[str, str]], /, **variables: Any) -> list[int]:
        """The conversation, up to where the assistant speaks."""
        if self.template is None:
            raise ArgumentError("the model has no chat template; give it plain text")
        conversation = [{key: _valid(text) for key, text in each.items()} for each in messages]
        try:
            ids: Any = self._tokenizer.apply_chat_template(
                conversation,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
                **{"add_generation_prompt": True, **variables},
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise PipelineError(
                f"the model's chat template failed: {error}; pass --no-chat to go without it"
            ) from None
        if unread := [name for name in variables if name not in re.findall(r"\w+", self.template)]:
            raise ArgumentError(
                f"the model's chat template has no variable {unread[0]!r}; leave it out"
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: Any = self._tokenizer.decode(
            list(ids), skip_special_tokens=self._skips, clean_up_tokenization_spaces=False
        )
        return text

    def piece(self, token: int) -> str | None:
        """None for a token that adds no text: a special one, or one past the vocabulary."""
        piece: Any = self._tokenizer.convert_ids_to_tokens(token)
        return None if self._skips and piece in self.special else piece


class Answer:
    """Text as its tokens arrive. What a later token may change or make a stop is held back.

    `follows` is the prompt that it continues, since tokenizers drop the space that opens a text.
    """

    def __init__(
        self, codec: Codec, stops: Iterable[str] = (), follows: Sequence[int] = ()
    ) -> None:
        self._codec, self._stops = codec, tuple(stops)
        words = [t for t in follows if (p := codec.piece(t)) and not _BYTE_TOKEN.fullmatch(p)]
        self._window = words[-_CONTEXT:]
        self._taken = len(codec.decode(self._window))
        self._held = ""
        self._parts: list[str] = []
        self.stopped = False
        """Whether it has met a stop string, which the text leaves out."""

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def add(self, token: int) -> str:
        """The text that is now certain."""
        if self.stopped or (piece := self._codec.piece(token)) is None:
            return ""
        self._window.append(token)
        if _BYTE_TOKEN.fullmatch(piece):
            # One invalid byte makes U+FFFD of its whole run, so the run has to end first.
            if not self._stops or len(self._window) > _LONGEST_SEARCHED:
                return ""
            return "" if self._stop_in(self._held + self._fresh()) is None else self.end()
        fresh = self._fresh()
        whole = fresh.removesuffix("\ufffd")  # Which may be the start of a character.
        self._window = self._window[-_CONTEXT:]
        self._taken = len(self._codec.decode(self._window)) - (len(fresh) - len(whole))
        return self._give(whole, is_last=False)

    def end(self) -> str:
        """All that is still held back."""
        return "" if self.stopped else self._give(self._fresh(), is_last=True)

    def _fresh(self) -> str:
        return self._codec.decode(self._window)[self._taken :]

    def _give(self, fresh: str, is_last: bool) -> str:
        text = self._held + fresh
        cut = self._stop_in(text)
        self.stopped = cut is not None
        if cut is None:
            cut = len(text) if is_last else self._possible_stop_in(text)
        self._held = text[cut:]
        self._parts.append(text[:cut])
        return text[:cut]

    def _stop_in(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stops if stop in text), default=None)

    def _possible_stop_in(self, text: str) -> int:
        starts = (i for i in range(len(text)) for stop in self._stops if stop.startswith(text[i:]))
        return next(starts, len(text))


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ArgumentError(f"{text!r:.80} is not valid UTF-8; expected text") from None
    return text
