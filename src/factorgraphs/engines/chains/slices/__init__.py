"""Exact filtering of any dynamic graph whose belief stays bounded, one slice at a time.

The belief is a table of logs over the discrete variables that the next step reads, and a triangle of rows
over the real ones. Each is kept in as many independent pieces as the model allows.
"""
