"""Filters for chains whose dynamics and readings are a user's functions.

A step has two halves, a move and a reading. Each takes in a function's values, and leaves the next points to
evaluate. A filter's kernel loops over the halves, and runs the tapes of functions that could be traced. Any
other function is called from Python, between one half and the next.
"""
