"""All of a graph's tables in one flat array, each scaled so that its largest entry is 1."""

import math
from functools import cached_property

import numpy as np

from factorgraphs.arrays import Floats, Ints, starts
from factorgraphs.engines.discrete.patterns import MOST_ENTRIES
from factorgraphs.errors import TooLarge
from factorgraphs.model.snapshot import Snapshot

_TINY = 1e-300
"""Stands in for smaller positive values, so that only hard zeros are zero. It always forces logs."""


class Tables:
    """Shared tables are stored once. The arrays `offset` to `has_zero` have an entry for each factor."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.wiring, self._arrays = snapshot.wiring, snapshot.catalog.variables()
        self.cardinalities = snapshot.catalog.cardinalities()
        self.state_start = starts(self.cardinalities)
        groups = [group for group in snapshot.groups if len(group.ids)]
        self._entries = [group.factor.entries() for group in groups]
        sizes = [math.prod(group.factor.table_shape) for group in groups]
        if max(sizes, default=0) > MOST_ENTRIES:
            raise TooLarge(
                f"No table may have more than {MOST_ENTRIES:,} entries.", 8 * max(sizes), 8 * MOST_ENTRIES
            )
        counts = np.array(
            [e.array.size // size for e, size in zip(self._entries, sizes, strict=True)], np.int64
        )
        self._sizes = np.array(sizes, np.int64).repeat(counts)
        self._are_logs = np.array([entries.are_logs for entries in self._entries], bool).repeat(counts)

        table = starts(counts)[:-1].repeat(np.array([len(group.ids) for group in groups], np.int64))
        row = 0
        for group, count in zip(groups, counts.tolist(), strict=True):
            if count > 1:
                table[row : row + len(group.ids)] += group.factor.table_numbers().ravel()
            row += len(group.ids)

        self._table = table
        self._log_scales: dict[bool, Floats] = {}
        self._start = start = starts(self._sizes)[:-1]
        self.values, self._log_peaks = self._scaled()
        positive = self.values > 0
        self.offset: Ints = start[table]
        smallest = np.minimum.reduceat(np.where(positive, self.values, 1), start)
        self.low: Ints = (np.frexp(smallest)[1] - 1).astype(np.int64)[table]
        """No positive entry is below 2 ** low."""
        self.has_zero = ~np.logical_and.reduceat(positive, start)[table]
        self.has_variables = self.wiring.scopes.start[1:] > self.wiring.scopes.start[:-1]

    @property
    def slice_orders(self) -> list[Ints]:
        """If all the arrays share a leading axis, such as time: as declared, and slice by slice each way."""
        arrays, ids = self._arrays, np.arange(len(self.cardinalities))
        if len(arrays) < 2 or not arrays[0].shape or len({x.shape[:1] for x in arrays}) > 1 or not len(ids):
            return []
        times = np.concatenate([np.arange(len(x)).repeat(x.size // len(x)) for x in arrays])
        return [ids, np.lexsort((ids, times)), np.lexsort((-ids, times))]

    def _raw(self) -> Floats:
        return np.concatenate([np.empty(0), *(entries.array.ravel() for entries in self._entries)])

    def _scaled(self) -> tuple[Floats, Floats]:
        """The scaled values, and the log of each table's scale."""
        values, are_logs = self._raw(), self._are_logs
        in_logs = are_logs.repeat(self._sizes)
        support = (values > 0) | (in_logs & (values > -np.inf))
        peaks = np.maximum.reduceat(values, self._start)
        empty = peaks == np.where(are_logs, -np.inf, 0)
        peaks[empty] = ~are_logs[empty]
        spread = peaks.repeat(self._sizes)
        with np.errstate(over="ignore", under="ignore"):
            np.divide(values, spread, out=values, where=~in_logs)
            if are_logs.any():
                np.subtract(values, spread, out=values, where=in_logs)
                np.exp(values, out=values, where=in_logs)
        values[support & (values < _TINY)] = _TINY
        return values, np.log(peaks, out=peaks, where=~are_logs)

    @cached_property
    def _shifted_logs(self) -> tuple[Floats, Floats]:
        """Taken from what the user gave, so none is clipped. Each table moves towards zero only as far as
        its nearest entry, so that a huge log never swamps a small one.
        """
        logs = self._raw()
        with np.errstate(divide="ignore"):
            np.log(logs, out=logs, where=~self._are_logs.repeat(self._sizes))
        lowest = np.minimum.reduceat(np.where(logs > -np.inf, logs, np.inf), self._start)
        shifts = np.minimum(np.maximum(lowest, 0), self._log_peaks)
        logs -= shifts.repeat(self._sizes)
        return logs, shifts

    @property
    def logs(self) -> Floats:
        return self._shifted_logs[0]

    def log_scales(self, logs: bool) -> Floats:
        """For each factor, what `logs` or `values` leaves out. A factor without variables is all scale."""
        if logs not in self._log_scales:
            scales = (self._shifted_logs[1] if logs else self._log_peaks)[self._table]
            self._log_scales[logs] = np.where(self.has_zero & ~self.has_variables, -np.inf, scales)
        return self._log_scales[logs]
