"""Hidden Markov models."""

from factorgraphs.apps.hmm.emissions import Categorical, LogLikelihood
from factorgraphs.apps.hmm.gaussian import Gaussian
from factorgraphs.apps.hmm.model import HMM
from factorgraphs.apps.hmm.results import Beliefs, Path, Prediction, Sample

__all__ = ["HMM", "Beliefs", "Categorical", "Gaussian", "LogLikelihood", "Path", "Prediction", "Sample"]
