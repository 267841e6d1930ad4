"""Compilation, threads, memory limits and progress."""
