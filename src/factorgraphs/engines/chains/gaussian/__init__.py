"""Chains of real variables."""
