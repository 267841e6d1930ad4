"""Discrete children of real parents: exact inference, and quadrature along what the links turn on."""
