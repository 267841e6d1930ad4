"""Run kernels on worker threads, with progress and a prompt answer to Ctrl-C."""

import contextlib
import os
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import TypeAlias, TypeVar

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.errors import ModelError

Result = TypeVar("Result")

Progress: TypeAlias = bool | Callable[[float], object] | None
"""True for a bar on standard error, or a function that is given the fraction done."""

DONE, STOP = 0, 1
"""The two cells of a pulse: a kernel adds the work it has done to one, and returns once the other is set."""


def new_pulse() -> Floats:
    return np.zeros(2)


def thread_count(threads: int | None) -> int:
    """The user's choice, or every core that the process may use."""
    if threads is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not isinstance(threads, Integral) or threads < 1:
        raise ModelError(f"threads must be a positive integer, not {threads!r}.")
    return int(threads)


def parallel_map(function: Callable[[int], Result], items: range, threads: int | None) -> list[Result]:
    count = thread_count(threads)
    if count == 1:
        return list(map(function, items))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, items))


def run_workers(worker: Callable[[Floats], object], count: int, total: float, progress: Progress) -> None:
    """Run `worker(pulse)` on `count` threads. The caller's thread waits, so it can take an interrupt.

    The pool lives for this call only, which keeps the library safe to fork.
    """
    from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

    pulses = [new_pulse() for _ in range(count)]
    with _reporter(progress) as report, ThreadPoolExecutor(count) as pool:
        try:
            running = {pool.submit(worker, pulse) for pulse in pulses}
            while running:
                finished, running = wait(running, timeout=0.1, return_when=FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                report(min(sum(pulse[DONE] for pulse in pulses) / total, 0.99) if running else 1.0)
        finally:
            for pulse in pulses:
                pulse[STOP] = 1


@contextlib.contextmanager
def _reporter(progress: Progress) -> Iterator[Callable[[float], object]]:
    if callable(progress):
        yield progress
    elif progress:
        with contextlib.ExitStack() as stack:
            yield _LateBar(stack)
    else:
        yield lambda fraction: None


class _LateBar:
    """A bar that appears only if the work outlasts the first look at it."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._show: Callable[[float], None] | None = None

    def __call__(self, fraction: float) -> None:
        if self._show is None and fraction < 1:
            from rich.console import Console
            from rich.progress import Progress as Bar

            bar = self._stack.enter_context(Bar(console=Console(stderr=True), transient=True))
            task = bar.add_task("Working", total=1)
            self._show = lambda done: bar.update(task, completed=done)
        if self._show:
            self._show(fraction)
