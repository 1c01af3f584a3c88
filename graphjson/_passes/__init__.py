"""Transformations of a graph that no backend is specific to."""
