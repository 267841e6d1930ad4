"""Exact inference over tables."""
