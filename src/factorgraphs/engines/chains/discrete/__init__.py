"""Chains of discrete variables: lay them out as `layout.Chains`, and ask `queries`."""
