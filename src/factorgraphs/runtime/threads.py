"""Run kernels on worker threads, with progress and a prompt answer to Ctrl-C."""

import contextlib
import itertools
import os
import signal
import threading
import time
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


class Stopped(Exception):
    """Ends a worker's part of a call that has already failed or been interrupted."""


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


@contextlib.contextmanager
def crew(count: int, pulse: Floats) -> Iterator[Callable[[Callable[[int, int], object], int], None]]:
    """Threads for many short rounds. `run(task, n)` calls `task(item, worker)` for n items, and waits.

    The caller's thread is worker 0, so it takes an interrupt. On any failure the pulse stops the others.
    """
    from concurrent.futures import ThreadPoolExecutor, wait

    def run(task: Callable[[int, int], object], items: int) -> None:
        waiting, failures = itertools.count(), []

        def guarded(step: Callable[..., object], *arguments: object) -> None:
            try:
                step(*arguments)
            except BaseException as error:
                failures.append(error)
                pulse[STOP] = 1

        def work(worker: int) -> None:
            while (item := next(waiting)) < items and not failures:
                task(item, worker)

        if not pool or items == 1:
            return work(0)
        others = [pool.submit(guarded, work, worker) for worker in range(1, min(count, items))]
        was_stopped = pulse[STOP]
        guarded(work, 0)
        while not all(future.done() for future in others):
            guarded(wait, others)
        if causes := [error for error in failures if not isinstance(error, Stopped)]:
            pulse[STOP] = was_stopped  # The caller may catch this and go on.
        if failures:
            raise (causes or failures)[0]
        return None

    with ThreadPoolExecutor(count - 1) if count > 1 else contextlib.nullcontext() as pool:
        yield run


def run_workers(worker: Callable[[Floats], object], count: int, total: float, progress: Progress) -> None:
    """Run `worker(pulse)` on `count` threads. The caller's thread waits, so it can take an interrupt.

    The pool lives for this call only, which keeps the library safe to fork.
    """
    from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

    pulses = [new_pulse() for _ in range(count)]
    with reporter(progress) as report, ThreadPoolExecutor(count) as pool:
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


def interruptibly(work: Callable[[Floats], Result]) -> Result:
    """Run a kernel that watches a pulse."""
    results = []
    run_workers(lambda pulse: results.append(work(pulse)), 1, 1, None)
    return results[0]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until a few lines that belong together have run."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    caught = []
    handler = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def reporter(progress: Progress) -> Iterator[Callable[[float], object]]:
    if callable(progress):
        yield progress
    elif progress:
        with contextlib.ExitStack() as stack:
            yield _LateBar(stack)
    else:
        yield lambda fraction: None


class _LateBar:
    """A bar that appears only if the work lasts a while."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack, self._began = stack, time.monotonic()
        self._show: Callable[[float], None] | None = None

    def __call__(self, fraction: float) -> None:
        if self._show is None and fraction < 1 and time.monotonic() - self._began > 0.05:
            from rich.console import Console
            from rich.progress import Progress as Bar

            bar = self._stack.enter_context(Bar(console=Console(stderr=True), transient=True))
            task = bar.add_task("Working", total=1)
            self._show = lambda done: bar.update(task, completed=done)
        if self._show:
            self._show(fraction)
