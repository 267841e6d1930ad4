"""Elimination orders and trees. Nothing here knows about probabilities."""
