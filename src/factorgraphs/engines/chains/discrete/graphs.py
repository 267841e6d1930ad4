"""Recognising chains in a graph."""

from factorgraphs.engines.chains import Chain
from factorgraphs.model.snapshot import Snapshot


def recognise(snapshot: Snapshot) -> Chain | None:
    return None
