"""State-space models: Kalman filters and smoothers."""

from factorgraphs.apps.kalman.linear import StateSpace
from factorgraphs.apps.kalman.results import Estimates, Forecast, Sample

__all__ = ["Estimates", "Forecast", "Sample", "StateSpace"]
