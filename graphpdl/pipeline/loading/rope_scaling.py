"""What a model's RoPE scaling asks of `attention`. All pure."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from graphpdl.errors import PipelineError
from graphpdl.pipeline.words import as_json, not_supported

FORMULA_KEYS = (
    "rope_factor",
    "rope_low_freq_factor",
    "rope_high_freq_factor",
    "rope_original_context",
)
"""`attention`'s arguments for Llama 3's scaling, which its kernels compute."""

ORIGINAL = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"


@dataclass(frozen=True)
class Scaling:
    formula: Mapping[str, float] = field(default_factory=dict)
    frequencies: tuple[float, ...] = ()
    """For the kinds that have no formula."""
    magnitude: float = 1.0
    """Of cosines and sines, so the scores grow by its square."""
    notice: str | None = None
    latent_growth: float = 1.0
    """Of all of latent attention's scores, by DeepSeek's `mscale_all_dim`."""


@dataclass(frozen=True)
class RopeSettings:
    """One set from a config.json, and the model around it."""

    key: str
    values: Mapping[str, Any]
    trained: object
    """The config's `max_position_embeddings`."""
    longest: float
    """The most tokens that a sequence can hold here."""

    def refusal(self, name: str, expected: str) -> PipelineError:
        return PipelineError(not_supported(f"{self.key}.{name}", self.values.get(name), expected))

    def number(self, name: str, default: object = None) -> float:
        value = default if self.values.get(name) is None else self.values[name]
        if not _is_positive(value):
            raise self.refusal(name, "a number above 0")
        return float(value)  # type: ignore[arg-type]

    @property
    def original(self) -> float:
        if (original := self.number(ORIGINAL, self.trained)) <= 1:
            raise self.refusal(ORIGINAL, "a number above 1")
        return original

    @property
    def stretch(self) -> float:
        trained: Any = self.trained
        return self.number("factor", trained / self.original if _is_positive(trained) else None)

    @property
    def share(self) -> float:
        if (share := self.number(_SHARE, 1)) > 1:
            raise self.refusal(_SHARE, "a number above 0, up to 1")
        return share

    def grown(self, weight: float) -> float:
        """YaRN's `mscale`."""
        return 1 + weight * math.log(max(self.stretch, 1)) / 10


def scaling_of(
    rope: RopeSettings, theta: float, head_size: int, columns: int | None = None
) -> Scaling:
    """`columns` are those that the step rotates, if it says.

    Most families' code ignores `partial_rotary_factor`, so it counts only where a step agrees.
    """
    kind = rope.values.get("rope_type") or "default"
    if not isinstance(kind, str) or kind not in _KINDS:
        raise rope.refusal("rope_type", " or ".join(map(as_json, _KINDS)))
    turned = head_size if kind == "proportional" else int(head_size * rope.share)
    if columns is None and turned != head_size:
        raise rope.refusal(_SHARE, "1, unless the step has rope_columns")
    if columns is not None and columns != turned:
        raise PipelineError(
            f"rope_columns is {columns}, but {rope.key} in config.json rotates {turned} of a "
            f"head's {head_size}; compute it from {rope.key}.{_SHARE}"
        )
    scaling = _KINDS[kind](rope, theta, turned)
    if kind == "default" or not rope.values.get("mscale_all_dim"):
        return scaling
    return replace(scaling, latent_growth=rope.grown(rope.number("mscale_all_dim")) ** 2)


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 1e-30 < value < 1e30


def _plain(theta: float, size: int) -> list[float]:
    return [theta ** (-column / size) for column in range(0, size, 2)]


def _llama3(rope: RopeSettings, theta: float, size: int) -> Scaling:
    low, high = rope.number("low_freq_factor", 1), rope.number("high_freq_factor", 4)
    values = rope.number("factor", 1), low, high, rope.original
    return Scaling(dict(zip(FORMULA_KEYS, values, strict=True)))


def _linear(rope: RopeSettings, theta: float, size: int) -> Scaling:
    factor = rope.number("factor")
    return Scaling(frequencies=tuple(each / factor for each in _plain(theta, size)))


def _proportional(rope: RopeSettings, theta: float, size: int) -> Scaling:
    """The pairs are those of a whole head, and the slowest stand still."""
    factor, moving = rope.number("factor", 1), int(rope.share * size // 2)
    kept = [each / factor for each in _plain(theta, size)[:moving]]
    return Scaling(frequencies=(*kept, *[0.0] * (size // 2 - moving)))


def _yarn(rope: RopeSettings, theta: float, size: int) -> Scaling:
    """Pairs that turn often within the original context stay, and those that seldom do slow."""
    if theta <= 1:
        raise PipelineError(f"rope_theta is {theta}; YaRN needs more than 1")

    def pair_with(name: str, usual: int) -> float:
        turns = rope.number(name, usual) if rope.values.get(name) else usual
        return size / 2 * math.log(rope.original / (2 * math.pi * turns), theta)

    first, last = pair_with("beta_fast", 32), pair_with("beta_slow", 1)
    if (truncates := rope.values.get("truncate", True)) not in (True, False, None):
        raise rope.refusal("truncate", "true or false")
    if not truncates and "." in rope.key:
        raise rope.refusal("truncate", "true, since transformers ignores it in a layer type's set")
    if truncates:
        first, last = math.floor(first), math.ceil(last)
    first, stretch = max(first, 0), rope.stretch
    width = min(last, size - 1) - first or 1e-3
    slowed = (min(max((pair - first) / width, 0), 1) for pair in range(size // 2))
    pairs = zip(_plain(theta, size), slowed, strict=True)
    frequencies = tuple(plain * (1 - share + share / stretch) for plain, share in pairs)

    usual = rope.grown(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        usual = rope.grown(rope.number("mscale")) / rope.grown(rope.number("mscale_all_dim"))
    return Scaling(frequencies=frequencies, magnitude=rope.number("attention_factor", usual))


def _longrope(rope: RopeSettings, theta: float, size: int) -> Scaling:
    """A cached key cannot change its angles as its sequence grows, so the longest one decides."""
    is_long = rope.longest > rope.original
    factors = rope.values.get(name := "long_factor" if is_long else "short_factor")
    pairs = size // 2
    if (
        not isinstance(factors, list)
        or len(factors) != pairs
        or not all(map(_is_positive, factors))
    ):
        raise rope.refusal(name, f"a list of {pairs} numbers above 0")
    usual = math.sqrt(1 + math.log(max(rope.stretch, 1), rope.original))
    notice = (
        f"graphpdl: sequences may pass {rope.original:,.0f} tokens, so LongRoPE's long factors "
        "apply to the shorter ones too, unlike in transformers; a context within that gives "
        "the short factors"
    )
    return Scaling(
        frequencies=tuple(a / b for a, b in zip(_plain(theta, size), factors, strict=True)),
        magnitude=rope.number("attention_factor", usual),
        notice=notice if is_long else None,
    )


_KINDS: dict[str, Callable[[RopeSettings, float, int], Scaling]] = {
    "default": lambda *_: Scaling(),
    "llama3": _llama3,
    "linear": _linear,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
