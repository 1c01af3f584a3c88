"""Analyses what a graph means, however it was written: its canonical form, and the differences between two."""
