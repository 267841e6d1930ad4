"""Chains of discrete variables."""
