"""The order of one batch's work: an empty context, prefill, and then decode steps."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from graphpdl.models.batch import Batch
from graphpdl.models.bursts import bursts
from graphpdl.models.contract import nan_error
from graphpdl.models.forward import Forward
from graphpdl.models.prefill import Prefill
from graphpdl.models.sampling import Sampling
from graphpdl.models.state import RecurrentState
from graphpdl.models.steps import DecodeStep, DecodeSteps
from graphpdl.models.usage import Usage
from graphpdl.ops.sample import NO_TOKEN, seed_from_row
from graphpdl.pipeline.pipeline import Pipeline


class TokenLoop:
    """It checks no argument. Call `decode` and `logits` inside `in_use`."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self._forward = pipe, Forward(pipe)
        self.batch = Batch(self._forward)
        self.steps = DecodeSteps(self._forward, self.batch)
        self.prefill = Prefill(self._forward, self.batch)
        self._state = RecurrentState(self._forward.plan, pipe.state, self._forward.shares_reads)

    @contextmanager
    def in_use(self) -> Iterator[int]:
        """Yields the most sequences in a batch, and leaves nothing queued."""
        try:
            with self._state.borrowed(self._trial()):
                yield self.batch.rows if self._state.follows_sequences() else 1
        finally:
            self._forward.finish()

    def decode(
        self,
        prompts: list[list[int]],
        first: int,
        count: int,
        sampling: Sampling,
        seed: int,
        take: Callable[[int, int], bool],
        report: Callable[[int], object],
    ) -> Usage:
        """The prompts are numbered from `first`. `take(number, id)` says whether one goes on.

        `report(tokens)` says how many of theirs are in the KV cache.
        """
        began, lengths = time.perf_counter(), [len(prompt) for prompt in prompts]
        in_chunks = self._state.follows_sequences() and max(lengths) > 1
        resumed = in_chunks and self._forward.resumes
        taken = prompts if resumed else [each[:-1] for each in prompts]
        step = self.steps.get(len(prompts), sampling)
        opening = self.steps.get(len(prompts), sampling, resumed)
        if in_chunks:
            self.prefill.prepare(sum(map(len, taken)))
        prepared = time.perf_counter()

        self._state.reset()  # After the captures, whose warm-ups write to it.
        self.batch.make_room(lengths)
        if in_chunks:
            self.prefill.run(taken, report)
        else:
            for done, _ in enumerate(self._feed(step, taken[0])):
                report(done)
        ids, positions = [each[-1] for each in prompts], [length - 1 for length in lengths]
        self.batch.place(ids, positions, seed_from_row(seed, first) if first else seed)
        self._forward.finish()
        report(sum(lengths))
        filled = opened = time.perf_counter()

        running, steps, tokens = list(range(len(prompts))), 0, 0
        for burst in bursts(opening.run, step.run, self.batch.history, count):
            opened = opened if steps else time.perf_counter()
            steps += len(burst)
            for ids in burst:
                if spoilt := [row for row in running if ids[row] == NO_TOKEN]:
                    raise nan_error(self.pipe, first + spoilt[0])
                tokens += len(running)
                running = [row for row in running if take(first + row, ids[row])]
            if not running:
                break
        ended = time.perf_counter()

        later = step.bytes_read([length + 1 for length in lengths], steps - 1)
        return Usage(
            prompt_tokens=sum(lengths),
            new_tokens=tokens,
            steps=steps,
            prepare_seconds=prepared - began,
            prompt_seconds=filled - prepared,
            decode_seconds=ended - filled,
            bytes_read=opening.bytes_read(lengths) + later,
            first_token_seconds=opened - prepared,
        )

    def logits(self, prompt: Sequence[int], chunk: int) -> torch.Tensor:
        self.batch.make_room([len(prompt)])
        if chunk > 1 and self._state.follows_sequences():
            self._state.reset()
            return self.prefill.logits(prompt, chunk)
        step = self.steps.get(1, Sampling())
        self._state.reset()
        return torch.cat([row.clone() for row in self._feed(step, prompt)])

    def close(self) -> None:
        self.steps.close()
        self.prefill.close()

    def _feed(self, step: DecodeStep, prompt: Sequence[int]) -> Iterator[torch.Tensor]:
        """Take one sequence through the step, token by token. Yields logits, as `run` does."""
        self.batch.place([0], [0])
        for token in prompt:
            self.batch.ids[:1].fill_(token)
            yield step.run()[:1]

    def _trial(self) -> Iterator[Callable[[], object]]:
        """Two tokens, since the first may store in a state what it holds already."""
        dims = self._forward.plan.spec.dims
        for position, token in enumerate((0, dims.fixed["vocab"] - 1)):
            self.batch.place([token], [min(position, dims.fixed["context"] - 1)])
            yield functools.partial(self.batch.advance, dims.buckets[0], Sampling())
