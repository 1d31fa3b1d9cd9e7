"""What a replay reads, and whether L2 could serve it. All pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphpdl.measure.ceiling import L2_MULTIPLE
from graphpdl.runtime.launches import Chosen, Launch
from graphpdl.runtime.reads import Attended, weight_bytes


@dataclass(frozen=True)
class Traffic:
    weight_bytes: int
    """What the launches read of their `Weight`s."""
    held_bytes: int
    """The size of those weights, each counted once."""
    cache_bytes: int = 0
    """What `attention` reads of the KV cache."""

    @classmethod
    def of(
        cls,
        launches: Sequence[Launch],
        choices: Sequence[Chosen] = (),
        attended: Sequence[Attended] = (),
    ) -> "Traffic":
        """`choices` and `attended` are from a run that made those launches."""
        held = {w.data.data_ptr(): w.nbytes for launch in launches for w in launch.weights}
        cache_bytes = sum(call.nbytes() for call in attended)
        return cls(sum(weight_bytes(launches, choices)), sum(held.values()), cache_bytes)

    def eviction_bytes(self, l2_bytes: int) -> int:
        """What to read between replays: nothing, if the weights push each other out of L2."""
        enough = L2_MULTIPLE * l2_bytes
        return 0 if min(self.weight_bytes, self.held_bytes) >= enough else enough

    def l2_in_words(self, l2_bytes: int) -> str:
        """How it is ensured that the weights come from memory."""
        l2 = f"the {l2_bytes / 1e6:.0f} MB of L2"
        if evicted := self.eviction_bytes(l2_bytes):
            how = f"{evicted / 1e6:.0f} MB of other data is read before each replay, to clear {l2}"
        else:
            how = f"a replay reads at least {L2_MULTIPLE} times {l2}, so none are left for the next"
        # Small shared vectors, such as one gain for every layer, are not worth a remark.
        if self.weight_bytes > 1.01 * self.held_bytes:
            return f"{how}; but a weight that one replay reads again may come from L2"
        return how
