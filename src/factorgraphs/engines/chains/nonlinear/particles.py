"""The bootstrap particle filter, with systematic resampling."""

import math
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Floats, Ints
from factorgraphs.engines.chains.nonlinear.functions import Taped, evaluate, wrapped
from factorgraphs.runtime.elementary import exp
from factorgraphs.runtime.kernels import leaf, reassociating
from factorgraphs.runtime.reductions import sum_of

FINE, BAD_STATE, BAD_READING, EXTINCT = range(4)


class Cloud(NamedTuple):
    particles: Floats
    logs: Floats
    """Of the normalised weights."""
    weights: Floats
    spare: Floats
    """A row for each component of the state or of a reading."""


class Rules(NamedTuple):
    noiseless: Ints
    """The components that start out uncertain and get no noise, so that resampling can wear them out."""
    resample_below: float


class Stretch(NamedTuple):
    """Some steps, and room for their results. Every array has a row for each."""

    first: int
    roots: Floats
    """Of the noise that is added to the transition's values."""
    normals: Floats
    """Those for the noise, and one more for resampling."""
    observed: Floats
    whiteners: Floats
    """Empty if the observation gives log-likelihoods. A lone one serves all the steps."""
    log_likelihoods: Floats
    """They come in as the normalisers, or NaN if nothing is observed."""
    means: Floats
    covs: Floats
    effective: Floats


@leaf
def sweep_particles(
    tapes: tuple[Taped, Taped], cloud: Cloud, rules: Rules, stretch: Stretch, first: int, stop: int
) -> tuple[int, int]:
    """Go through these halves. Returns a status, and the step that has it."""
    for half in range(first, stop):
        step, is_reading = half >> 1, half & 1
        row = step - stretch.first
        if not math.isnan(stretch.log_likelihoods[row]) if is_reading else step > 0:
            evaluate(tapes[is_reading], step, cloud.particles)
        if not is_reading:
            _scatter(tapes[0].values, cloud, stretch, row)
            continue
        status = _weigh(tapes[0], tapes[1], cloud, rules, stretch, row)
        if status:
            return status, step
    return FINE, 0


@leaf
def _scatter(moved: Floats, cloud: Cloud, stretch: Stretch, row: int) -> None:
    root, (count, size) = stretch.roots[row], cloud.particles.shape
    for j in range(size):
        column = cloud.spare[j]
        for i in range(count):
            column[i] = moved[i, j]
        for k in range(len(root)):
            normals = stretch.normals[row, k * count :]
            for i in range(count if root[k, j] != 0 else 0):
                column[i] += root[k, j] * normals[i]
        for i in range(count):
            cloud.particles[i, j] = column[i]


@leaf
def _weigh(
    transition: Taped, observation: Taped, cloud: Cloud, rules: Rules, stretch: Stretch, row: int
) -> int:
    """Take in the step's observation, record its results, and resample if the weights are uneven."""
    logs, weights, count = cloud.logs, cloud.weights, len(cloud.logs)
    is_observed, peak, is_sound = not math.isnan(stretch.log_likelihoods[row]), -np.inf, True
    if is_observed:
        _add_likelihoods(observation, cloud, stretch, row)
    for i in range(count):
        peak = max(peak, logs[i])
        is_sound &= logs[i] < np.inf
    if not is_sound or peak == -np.inf:
        return EXTINCT if is_sound else BAD_READING if math.isfinite(cloud.particles.sum()) else BAD_STATE
    for i in range(count):
        weights[i] = exp(logs[i] - peak)
    total = sum_of(weights)
    gain = peak + math.log(total)
    for i in range(count):
        weights[i] *= 1 / total
        logs[i] -= gain
    stretch.log_likelihoods[row] = stretch.log_likelihoods[row] + gain if is_observed else 0.0
    moments(cloud.particles, weights, transition.angles, cloud.spare, stretch.means[row], stretch.covs[row])
    if not math.isfinite(stretch.covs[row].sum()):
        return BAD_STATE
    stretch.effective[row] = effective = 1 / _dot(weights, weights, None)
    for j in rules.noiseless:  # Copies lie side by side, and count as one.
        run = squares = 0.0
        for i in range(count):
            run += weights[i]
            if i + 1 == count or cloud.particles[i + 1, j] != cloud.particles[i, j]:
                run, squares = 0.0, squares + run * run
        stretch.effective[row] = min(stretch.effective[row], 1 / squares)
    if is_observed and effective < rules.resample_below * count:
        _resample(cloud, transition.values, 0.5 * math.erfc(stretch.normals[row, -1] / math.sqrt(2)))
    return FINE


@leaf
def _add_likelihoods(observation: Taped, cloud: Cloud, stretch: Stretch, row: int) -> None:
    logs, misfits, count = cloud.logs, cloud.weights, len(cloud.logs)
    if not stretch.whiteners.size:
        for i in range(count):
            logs[i] += observation.values[i, 0]
        return
    whitener = stretch.whiteners[min(row, len(stretch.whiteners) - 1)]
    for j in range(len(whitener)):
        value, gaps = stretch.observed[row, j], cloud.spare[j]
        if math.isnan(value):
            continue
        for i in range(count):
            gap = value - observation.values[i, j]
            gaps[i], misfits[i] = wrapped(gap) if observation.angles[j] else gap, 0.0
        for k in range(j + 1):
            gaps = cloud.spare[k]
            for i in range(count if whitener[j, k] != 0 else 0):
                misfits[i] += whitener[j, k] * gaps[i]
        for i in range(count):
            logs[i] -= 0.5 * misfits[i] * misfits[i]


@leaf
def moments(values: Floats, weights: Floats, angles: Flags, spare: Floats, mean: Floats, cov: Floats) -> None:
    """An angle's are those of its differences from the mean direction."""
    for j in range(len(mean)):
        gaps, centre = spare[j], values[0, j]
        if angles[j]:
            sine = cosine = 0.0
            for i in range(len(gaps)):
                sine += weights[i] * np.sin(values[i, j])
                cosine += weights[i] * np.cos(values[i, j])
            centre = math.atan2(sine, cosine)
        for i in range(len(gaps)):
            gaps[i] = wrapped(values[i, j] - centre) if angles[j] else values[i, j] - centre
        shift = _dot(gaps, weights, None)
        for i in range(len(gaps)):
            gaps[i] -= shift
        mean[j] = centre + shift
        for k in range(j + 1):
            cov[j, k] = cov[k, j] = _dot(gaps, spare[k], weights)


@reassociating
def _dot(first: Floats, second: Floats, weights: Floats | None) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i] * (1.0 if weights is None else weights[i])
    return total


@leaf
def _resample(cloud: Cloud, copies: Floats, offset: float) -> None:
    """One comb of evenly spaced teeth. A particle is copied once for each tooth that falls on its weight."""
    (count, size), reached, filled, last = cloud.particles.shape, 0.0, 0, 0
    ancestors = cloud.logs
    for i in range(count):
        ancestors[i] = 0.0
    for i in range(count):  # Mark where each one's copies begin, which needs no branch.
        reached += cloud.weights[i] * count
        stop = min(int(reached + offset), count)
        ancestors[min(filled, count - 1)] = i if stop > filled else ancestors[min(filled, count - 1)]
        filled = stop
    for i in range(count):
        last = max(last, int(ancestors[i]))
        for j in range(size):
            copies[i, j] = cloud.particles[last, j]
    for i in range(count):
        cloud.logs[i], cloud.weights[i] = -math.log(count), 1 / count
        for j in range(size):
            cloud.particles[i, j] = copies[i, j]
