"""When `linear` loads and triggers. The defaults are pure functions of the shape."""

import struct

from graphpdl.ops.dispatch import choose
from graphpdl.ops.linear.heuristics import MOST_STAGES, MOST_TOKENS, STAGE_BYTES, Config
from graphpdl.ops.scheduling import NEVER, Scheduling, cycles_to_read
from graphpdl.runtime.device import H100, Gpu

_LEAD_RATE = 3500  # Bytes a nanosecond of the prefetch into L2: a little more than an H100 reads.
_BRIEF_STAGES = 18  # Of a CTA: about 12 µs of an H100's memory.
_TRIGGERS = {
    **{f"{count} unissued": (count, NEVER) for count in (2, 3, 1, 4, 0, 5, 6)},
    **{f"{count} unconsumed": (NEVER, count) for count in (2, 4)},
}


def pacing(
    config: Config, scheduling: Scheduling, early_weight: bool, early_gain: bool, gpu: Gpu = H100
) -> bytes:
    """The kernel's `Pacing`. Only a `Weight` may be read early, whatever the ratio."""
    stages, overlap_ratio = config.cta_stages, scheduling.overlap_ratio
    if overlap_ratio is None:
        unissued, unconsumed = choose("trigger", {"default": _usual_trigger(config), **_TRIGGERS})
    elif overlap_ratio == 0:
        unissued, unconsumed = stages, NEVER
    elif overlap_ratio == NEVER:
        unissued, unconsumed = NEVER, NEVER
    else:
        unissued, unconsumed = NEVER, stages - int(overlap_ratio * stages)
    early = scheduling.early_stages(stages) if early_weight else 0
    # A kernel that widens its rows follows a smaller one, which needs less of the bandwidth.
    widens = config.ring_wraps and config.rows > config.columns
    eager = widens and config.tokens in ((2,) if _is_brief_widening(config) else (1, 2))
    in_flight = (
        choose("early_in_flight", _depths(config, 3 if eager else 2, 2, 3, 1, MOST_STAGES)),
        choose("in_flight", _depths(config, 4, 3, MOST_STAGES)),
    )
    lead = 0
    if config.ring_wraps and early == stages:  # A share of the weights ends within the ring.
        lead = choose("lead", {count: count for count in (_usual_lead(config), 2, 4, 0, 1, 8)})
    cycles = cycles_to_read(STAGE_BYTES * config.geometry.grid[0], _LEAD_RATE, gpu)
    return struct.pack(
        "8i",
        early,
        early_gain and scheduling.prefetches,
        *in_flight,
        unissued,
        unconsumed,
        lead,
        cycles,
    )


def _is_brief_widening(config: Config) -> bool:
    """A small model's gate and up."""
    return config.rows >= 4 * config.columns and 12 <= config.cta_stages <= _BRIEF_STAGES


def _prefers_trigger(config: Config) -> bool:
    """Whether it gains more from an early trigger than from a lead."""
    return _is_brief_widening(config) and config.tokens in (2, 4)


def _usual_lead(config: Config) -> int:
    if _prefers_trigger(config):
        return 0
    return 2 if config.tokens == MOST_TOKENS else 4


def _usual_trigger(config: Config) -> tuple[int, int]:
    """The stages still unissued, or unconsumed, at which the next kernel may start."""
    stages = config.cta_stages
    if config.is_light:
        return round(_light_head_start(config) / (STAGE_BYTES * config.geometry.grid[0])), NEVER
    if _prefers_trigger(config):
        return 5, NEVER
    if config.tokens <= 4:
        # The path after the wait is short, so the next kernel needs a head start; the more so as
        # the CTAs of a long kernel drift apart, and the last of them decides.
        return (4 if stages >= 12 else 3), NEVER
    if config.tokens == MOST_TOKENS and stages <= 2:
        return NEVER, stages  # An earlier start would delay this kernel's many activations.
    # A short kernel that does not widen its rows precedes a long one, which can use the start.
    sooner = stages <= 4 and config.rows <= config.columns and config.tokens < MOST_TOKENS
    if config.tokens == 8:
        return 3 + sooner, NEVER
    if stages <= MOST_STAGES:
        return 2 + sooner, NEVER
    return (4 if config.tokens == 16 else 3), NEVER


def _light_head_start(config: Config) -> int:
    """The bytes still unissued at a light kernel's trigger: few where latency bounds the layer."""
    narrow_bytes = config.format.row_bytes(min(config.rows, config.columns))
    is_small = narrow_bytes < 2048 and config.rows * config.row_bytes < 8 << 20
    return (2 if is_small else 6) << 20


def _depths(config: Config, *counts: int) -> dict[int, int]:
    """No more stages can be in flight than the ring has."""
    return {depth: depth for depth in (min(count, config.stages) for count in counts)}
