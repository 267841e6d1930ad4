"""State-space models: Kalman filters and smoothers."""

from factorgraphs.apps.kalman.approximations import Extended, Particles, Unscented
from factorgraphs.apps.kalman.linear import StateSpace
from factorgraphs.apps.kalman.nonlinear import Nonlinear
from factorgraphs.apps.kalman.results import Estimates, Forecast, Sample

__all__ = ["Estimates", "Extended", "Forecast", "Nonlinear", "Particles", "Sample", "StateSpace", "Unscented"]
