"""Runs a compiled program on a GPU."""
