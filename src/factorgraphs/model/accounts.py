"""How a result was reached, and how far to trust it."""

from dataclasses import dataclass, fields
from typing import Any

from factorgraphs.errors import listing


@dataclass(kw_only=True, eq=False, repr=False)
class Account:
    """Every result has these. What its method does not measure is None. In a batch, an approximate method
    gives an array with an entry for each row, except for `method`, `exact` and `caveat`.
    """

    method: str = ""
    exact: Any = False
    converged: Any = True
    iterations: Any = None
    residual: Any = None
    """How much the last iteration would have changed things, had it not been damped."""
    skipped: Any = None
    """How many updates were left out because they could not be normalised."""
    log_evidence_bounds: Any = None
    """A lower and an upper bound, either of which may be infinite."""
    log_evidence_error: Any = None
    """The standard error of `log_evidence`."""
    effective_sample_size: Any = None
    r_hat: Any = None
    """The largest split R-hat of any state."""
    cost: Any = None
    """In a nonlinear graph: half the sum of the squared whitened residuals, after any loss."""
    initial_cost: Any = None
    reason: Any = None
    """Why an optimiser stopped, or why propagation among real variables did not converge."""
    caveat: Any = None
    """What is approximate even at convergence, where the rest is not."""

    def _adopt(self, account: "Account | str") -> None:
        """A name alone is that of an exact method."""
        if isinstance(account, str):
            self.method, self.exact = account, True
        else:
            self.__dict__.update(account.__dict__)

    def verdict(self) -> str:
        """A few words, such as `approximate, converged in 12 iterations`."""
        if self.exact is True:
            return "exact"
        caveats = [self.caveat] if self.caveat else []
        if not isinstance(self.converged, bool):
            return listing(
                ["approximate", f"{self.converged.sum():,} of {len(self.converged):,} converged", *caveats]
            )
        words = ["approximate", "converged" if self.converged else "NOT converged"]
        if self.iterations is not None:
            words[1] += f" in {self.iterations:,} iteration{'s' * (self.iterations != 1)}"
        if self.reason is not None and not self.converged:
            words.append(f"because {self.reason}")
        if self.r_hat is not None:
            words.append(f"R-hat {self.r_hat:.3f}")
        if self.effective_sample_size is not None:
            words.append(f"{self.effective_sample_size:,.0f} effective samples")
        return listing(words + caveats)


MEASURES = tuple(field.name for field in fields(Account) if field.name != "method")
