"""Say which observations make evidence impossible."""

import time
from collections.abc import Callable

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.errors import ImpossibleEvidence, TooLarge, Underdetermined, listing
from factorgraphs.model.catalog import Catalog
from factorgraphs.model.evidence import Evidence

_SECONDS = 1.0


def impossible_evidence(
    catalog: Catalog, evidence: Evidence, log_z: Floats, log_partition: Callable[[Evidence], Floats]
) -> ImpossibleEvidence:
    rows = np.flatnonzero(log_z == -np.inf).tolist()
    conflict = _smallest_conflict(evidence.case(rows[0]), log_partition)
    observations = list(conflict.describe(catalog))
    if observations:
        cause = f"{listing((f'{name}={value}' for name, value in observations), 20)} has probability zero"
    else:
        cause = "the factors give every assignment probability zero"
    if evidence.layout is None:
        return ImpossibleEvidence(f"Impossible evidence: {cause}.", dict(observations))
    others = f" So are {len(rows) - 1:,} more rows: {listing(rows[1:])}." if len(rows) > 1 else ""
    return ImpossibleEvidence(
        f"{evidence.layout.row_name(rows[0])} is impossible: {cause}.{others}"
        " With on_impossible='flag', the other rows are answered.",
        dict(observations),
        rows,
    )


def _smallest_conflict(case: Evidence, log_partition: Callable[[Evidence], Floats]) -> Evidence:
    """Drop ever shorter runs of observations while the rest stay impossible, for a bounded time."""
    kept = list(range(case.count))
    deadline = None
    length = len(kept)
    while length:
        first = 0
        while first < len(kept) and (deadline is None or time.monotonic() < deadline):
            rest = kept[:first] + kept[first + length :]
            try:
                needless = log_partition(case.only(rest))[0] == -np.inf
            except (TooLarge, Underdetermined):
                needless = False
            deadline = deadline or time.monotonic() + _SECONDS  # The first call may compile.
            if needless:
                kept = rest
            else:
                first += length
        length = (length + 1) // 2 if length > 1 else 0
    return case.only(kept)
