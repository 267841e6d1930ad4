"""Every error that the library raises on purpose."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice


class FactorGraphError(Exception):
    """The base of all errors below."""


class ModelError(FactorGraphError, ValueError):
    """A variable, factor, observation or option that makes no sense."""


class FormatError(FactorGraphError, ValueError):
    """A file that cannot be read. `line` counts from 1, and is None where no line is to blame."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class ImpossibleEvidence(FactorGraphError):
    """Evidence of probability zero.

    `observations` holds the ones that conflict, and `rows` the positions of a batch's impossible rows.
    """

    def __init__(
        self, message: str, observations: Mapping[str, object] | None = None, rows: Sequence[int] = ()
    ) -> None:
        super().__init__(message)
        self.observations = dict(observations or {})
        self.rows = tuple(rows)


class TooLarge(FactorGraphError):
    """Work that would pass the memory limit. `needed` and `allowed` are in bytes."""

    def __init__(self, message: str, needed: float = 0, allowed: float = 0) -> None:
        super().__init__(message)
        self.needed = needed
        self.allowed = allowed


class Underdetermined(FactorGraphError):
    """Real variables that the factors do not pin down. `variables` names them, up to 10,000."""

    def __init__(self, message: str, variables: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.variables = tuple(variables)

    @classmethod
    def of(cls, names: Sequence[str]) -> "Underdetermined":
        return cls(
            f"The factors and evidence do not determine {listing(map(repr, names), 12)}. "
            f"Give {'it' if len(names) == 1 else 'them'} a prior, hold one with evidence, or measure more.",
            names,
        )


class Inconclusive(FactorGraphError):
    """An approximate method found no assignment of positive weight, and no proof that there is none."""


def listing(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, separated by commas."""
    shown = [str(item) for item in islice(items, limit + 1)]
    return ", ".join(shown if len(shown) <= limit else [*shown[:limit], "..."])


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choices, with a space before it. Empty if none is near."""
    from difflib import get_close_matches

    by_folded: dict[str, list[str]] = {}
    for choice in islice(choices, 20_000):
        by_folded.setdefault(choice.casefold(), []).append(choice)
    near = [repr(c) for key in get_close_matches(word[:200].casefold(), by_folded) for c in by_folded[key]]
    return f" Did you mean {' or '.join(near[:3])}?" if near else ""
