"""Sums for kernels, which may be reordered so that they vectorise."""

from factorgraphs.arrays import Floats
from factorgraphs.runtime.kernels import reassociating


@reassociating
def sum_of(values: Floats) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    return total
