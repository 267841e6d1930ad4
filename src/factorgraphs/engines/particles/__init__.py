"""Particle belief propagation, for posteriors with several modes."""
