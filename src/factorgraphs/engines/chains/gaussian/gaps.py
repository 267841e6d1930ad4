"""What the sensors that were read say about those that were not."""

import numpy as np

from factorgraphs.arrays import Flags, Floats

_DEFINITE = 1e-10


def times(matrix: Floats, vectors: Floats) -> Floats:
    """One matrix, or one for each, times each vector."""
    return vectors @ matrix.T if matrix.ndim == 2 else np.einsum("...ij,...j->...i", matrix, vectors)


def complete_noise(cov: Floats, seen: Flags) -> tuple[Floats, Floats]:
    """For each row of `seen`: the regression of the whole noise on its seen part, and the covariance left.

    The regression is a square matrix, with zeros in the columns that are not seen.
    """
    which: slice | np.ndarray = slice(None)
    if cov.ndim == 2:
        packed = np.packbits(seen, axis=1)
        keys = packed.view(np.uint8 if packed.shape[1] == 1 else f"V{packed.shape[1]}").ravel()
        _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
        seen = seen[firsts]
    identity, scales = np.eye(seen.shape[1]), np.sqrt(cov.diagonal(0, -2, -1))
    gains = identity * seen[:, None]
    if np.count_nonzero(cov) > np.count_nonzero(scales):
        weights = seen / np.where(scales > 0, scales, np.inf)
        both = weights[:, None] * weights[..., None]
        if cov.ndim == 2 and (np.linalg.eigvalsh(cov) > _DEFINITE * cov.diagonal().max()).all():
            inverse = np.linalg.inv(cov * both + identity * ~seen[:, None]) * both  # Several times quicker.
        else:
            inverse = np.linalg.pinv(cov * both, 1e-14, hermitian=True) * both
        gains = np.where(seen[..., None], gains, cov @ inverse)
    rest = identity - gains
    return gains[which], (rest @ cov @ rest.swapaxes(-1, -2))[which]
