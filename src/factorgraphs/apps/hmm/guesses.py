"""Random emissions that suit some data, from which a fit can start."""

from collections import Counter
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from factorgraphs.apps.hmm.emissions import Categorical, Emission
from factorgraphs.apps.hmm.gaussian import Gaussian, column_scales
from factorgraphs.apps.hmm.sequences import read_sequences
from factorgraphs.arrays import Floats
from factorgraphs.errors import ModelError, listing
from factorgraphs.model.reals import read_values
from factorgraphs.model.states import MAX_STATES, is_missing

Kind: TypeAlias = Literal["categorical", "gaussian", "diagonal", "full"]

_NOTHING = "A model cannot be guessed from data without any observation."


def guesser(data: Any, size: int, kind: Kind, rng: np.random.Generator) -> Callable[[], Emission | Floats]:
    if kind not in get_args(Kind):
        raise ModelError(f"emission must be one of {listing(map(repr, get_args(Kind)))}, not {kind!r}.")
    if kind == "categorical":
        return _categorical(data, size, rng)
    values, _, form = read_sequences(
        data, int(kind != "gaussian"), lambda each: read_values(each, "observation")
    )
    if kind == "gaussian" and form == "array":
        raise ModelError(
            f"Data of shape {np.shape(data)} could be one sequence of vectors, for emission='diagonal' or "
            "'full'. If each row is a sequence of scalars, pass list(data)."
        )
    values = values[:, None] if kind == "gaussian" else values
    if not len(values := values[~np.isnan(values).all(axis=1)]):
        raise ModelError(_NOTHING)
    scales = column_scales(values, np.ones(values.shape[1]))
    centre = np.nansum(values, axis=0) / np.maximum((values == values).sum(axis=0), 1)
    means = np.tile(centre, (size, 1))
    broad = Gaussian(means, cov=np.diag(scales)) if kind == "full" else Gaussian(means, variance=scales)
    broad = Gaussian(means[:, 0], variance=scales[0]) if kind == "gaussian" else broad
    points = np.nan_to_num((values - centre) / np.sqrt(scales))
    return lambda: broad.refitted(values, 0.99 * np.eye(size)[_clusters(points, size, rng)] + 0.01 / size, ())


def _categorical(data: Any, size: int, rng: np.random.Generator) -> Callable[[], Emission | Floats]:
    """Whole numbers from zero up are their own positions. Other symbols are listed as they first appear."""

    def as_objects(observations: NDArray[Any]) -> NDArray[Any]:
        return np.where(np.ma.getmaskarray(observations), np.array(None), np.ma.getdata(observations))

    try:
        counts = Counter(read_sequences(data, 0, as_objects).values.tolist())
    except TypeError:
        raise ModelError("A categorical observation must be one symbol, such as a number or text.") from None
    if not (labels := [label for label in counts if not is_missing(label)]):
        raise ModelError(_NOTHING)
    if any(isinstance(label, float) and not label.is_integer() for label in labels):
        raise ModelError(
            "These observations are real numbers. Use emission='gaussian', 'diagonal' or 'full'."
        )
    are_positions = all(isinstance(label, Real) and 0 <= float(label) < MAX_STATES for label in labels)
    frequencies = np.array([counts[s] for s in (range(int(max(labels)) + 1) if are_positions else labels)])

    def guess() -> Emission | Floats:
        weights = frequencies * rng.exponential(size=(size, len(frequencies)))
        probs = weights / weights.sum(axis=1, keepdims=True)
        return probs if are_positions else Categorical(probs, labels)

    return guess


def _clusters(points: Floats, size: int, rng: np.random.Generator) -> NDArray[Any]:
    """The nearest of some seeds, chosen as in greedy k-means++."""
    nearest, distances = np.zeros(len(points), np.int64), np.full(len(points), np.inf)
    for cluster in range(size):
        chances = distances / distances.sum() if cluster and distances.any() else None
        seeds = points[rng.choice(len(points), 4 if cluster else 1, p=chances)]
        tried = (np.minimum(distances, ((points - seed) ** 2).sum(axis=1)) for seed in seeds)
        closer = min(tried, key=lambda each: float(each.sum()))
        nearest[closer < distances], distances = cluster, closer
    return nearest
