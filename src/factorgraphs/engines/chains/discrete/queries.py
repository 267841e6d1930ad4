"""The queries on `Chains`. Kernels run in slices that depend on the data alone, so threads change no digit.

Each query gives log Z for every sequence. It is -inf for an impossible one, whose other numbers mean nothing.
"""

import contextlib
from collections.abc import Callable, Iterator
from itertools import pairwise
from threading import get_ident
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Codes, Floats
from factorgraphs.engines.chains.discrete import beliefs, maxima
from factorgraphs.engines.chains.discrete.layout import BACKWARD, FORWARD, Chains
from factorgraphs.engines.chains.discrete.products import OVERRUN
from factorgraphs.engines.chains.discrete.sums import Messages, sweep
from factorgraphs.engines.discrete.execution import Resources
from factorgraphs.runtime.kernels import call_fixed
from factorgraphs.runtime.threads import STOP, Stopped, crew, new_pulse, reporter, thread_count

_SLICE_NANOSECONDS = 1e6
_NO_MESSAGES = Messages(np.empty((0, 1)), np.empty(0, bool))


class Marginals(NamedTuple):
    probs: Floats
    """Shaped `(steps, states)`."""
    log_z: Floats
    ends: Floats
    """The logs of each sequence's last marginal, however small. As `Chains.initial`, they continue it."""
    moves: Floats | None = None
    """The expected number of moves from each state to each."""


def bytes_needed(steps: int, states: int, arrays: float) -> float:
    """For a query that holds so many arrays with a number for each step and state."""
    return steps * (8.0 * states * arrays + 32)


def filtered(chains: Chains, resources: Resources) -> Marginals:
    """Each step's marginal given the steps up to it. It is NaN from the first impossible one on."""
    with _job(chains, resources, 2) as job:
        forward = job.messages()
        return job.combine(forward, _NO_MESSAGES, job.sweep(forward))


def smoothed(chains: Chains, resources: Resources, with_moves: bool = False) -> Marginals:
    """Each step's marginal given its whole sequence. Moves need fresh sequences that share one table."""
    with _job(chains, resources, 3 + with_moves) as job:
        forward, backward = job.messages(), job.messages()
        log_z = job.sweep(forward, backward)
        moves = job.count_moves(forward, backward) if with_moves else None
        return job.combine(forward, backward, log_z)._replace(moves=moves)


def best_paths(chains: Chains, resources: Resources) -> tuple[Codes, Floats]:
    """The most probable states of fresh sequences, and their log weights."""
    with _job(chains, resources, 2) as job:
        scores, states = np.empty((job.steps, job.size)), np.empty(job.steps, np.int32)
        log_z = np.zeros(len(chains.start) - 1)

        def decode(group: int) -> None:
            scratch = job.scratch()
            for first, last in job.slices(group):
                job.call(maxima.ascend, first, last, job.owner(first), scores, log_z, scratch)
            for first, last in job.slices(group)[::-1]:
                job.call(maxima.descend, first, last, scores, states)

        job.run(decode, len(job.groups))
        return states, log_z


def drawn_paths(
    chains: Chains, count: int, rng: np.random.Generator, resources: Resources
) -> tuple[Codes, Floats]:
    """Draws from the posterior of fresh sequences, shaped `(steps, count)`."""
    with _job(chains, resources, 2 + count) as job:
        forward, drawn = job.messages(), np.empty((job.steps, count), np.int32)
        log_z, scratch = job.sweep(forward), job.scratch()
        length = max(job.length // max(count, 1), 1)
        for last in range(job.steps, 0, -length):
            first = max(last - length, 0)
            uniforms = rng.random((last - first, count))
            job.call(beliefs.draw_back, first, last, forward, uniforms, drawn, scratch, repeats=count)
        return drawn, job.combine(forward, _NO_MESSAGES, log_z).log_z


@contextlib.contextmanager
def _job(chains: Chains, resources: Resources, passes: int) -> Iterator["_Job"]:
    job = _Job(chains, passes)
    if job.steps <= job.length and not resources.progress:
        yield job
        return
    threads = thread_count(resources.threads) if job.steps > job.length else 1
    with reporter(resources.progress) as job.report, crew(threads, job.pulse) as job.crew:
        yield job
        job.report(1.0)


class _Job:
    """A *group* is a run of whole sequences, about a slice long unless one of them is longer."""

    report: Callable[[float], object] | None = None
    crew: Callable[[Callable[[int, int], object], int], None] | None = None

    def __init__(self, chains: Chains, passes: int) -> None:
        self.chains, self.steps, self.size = chains, len(chains.rows), chains.initial.shape[1]
        self.length = int(_SLICE_NANOSECONDS / (15 + 2 * self.size + self.size**2 / 16)) + 16
        self.groups = [(0, self.steps)]
        if self.steps > self.length and len(chains.start) > 2:
            cuts = chains.start[chains.start.searchsorted(np.arange(0, self.steps, self.length))]
            self.groups = list(pairwise(sorted({*cuts.tolist(), self.steps})))
        self.pulse, self._caller = new_pulse(), get_ident()
        self._done, self._total = 0, passes * self.steps

    def run(self, task: Callable[[int], object], count: int) -> None:
        if self.crew:
            self.crew(lambda item, _: task(item), count)
        else:
            for item in range(count):
                task(item)

    def call(
        self, kernel: Callable[..., None], first: int, last: int, *arguments: object, repeats: int = 1
    ) -> None:
        if self.pulse[STOP]:
            raise Stopped
        call_fixed(kernel, 40 * self.size * self._total, self.chains, first, last, *arguments)
        self._done += (last - first) * repeats
        if self.report and get_ident() == self._caller:
            self.report(min(self._done / self._total, 0.99))

    def slices(self, group: int | None = None) -> list[tuple[int, int]]:
        first, last = (0, self.steps) if group is None else self.groups[group]
        return [(t, min(t + self.length, last)) for t in range(first, last, self.length)]

    def owner(self, step: int) -> int:
        return int(self.chains.start.searchsorted(step, "right")) - 1

    def scratch(self) -> Floats:
        return np.ones((beliefs.ONES + 1, self.size + 32))  # Wide, or threads would share cache lines.

    def messages(self) -> Messages:
        return Messages(np.empty((self.steps, self.size)), np.empty(self.steps, bool))

    def sweep(self, *sides: Messages) -> Floats:
        """Fill the forward messages, and any backward ones. Returns the logs of the forward scales."""
        log_z = np.zeros((len(sides), len(self.chains.start) - 1))

        def send(item: int) -> None:
            (group, way), scratch = divmod(item, len(sides)), self.scratch()
            for first, last in self.slices(group)[:: -1 if way == BACKWARD else 1]:
                own = self.owner(last - 1 if way == BACKWARD else first)
                self.call(sweep, first, last, way, own, sides[way], log_z[way], scratch)

        self.run(send, len(sides) * len(self.groups))
        return log_z[FORWARD]  # type: ignore[no-any-return]

    def combine(self, forward: Messages, backward: Messages, log_z: Floats) -> Marginals:
        ends, slices = np.empty((len(log_z), self.size)), self.slices()
        ends[:] = self.chains.initial

        def finish(item: int) -> None:
            first, last = slices[item]
            own = self.owner(first)
            self.call(beliefs.combine, first, last, own, forward, backward, log_z, ends, self.scratch())

        self.run(finish, len(slices))
        return Marginals(forward.values, log_z, ends)

    def count_moves(self, forward: Messages, backward: Messages) -> Floats:
        size, slices, block = self.size, self.slices(), beliefs.MOVES_AT_ONCE
        counts = np.zeros((min(len(slices), 8), 2, size, size))

        def count(part: int) -> None:
            room = np.empty((size, block)), np.zeros(block * size + OVERRUN), self.scratch()
            for first, last in slices[part :: len(counts)]:
                self.call(beliefs.count_moves, first, last, forward, backward, counts[part], *room)

        self.run(count, len(counts))
        plain, rest = counts.sum(axis=0)
        table = np.exp(self.chains.transitions.logs[: size * size]).reshape(size, size)
        return np.asarray(plain * table + rest)
