"""Cuts a graph and its inputs together, and searches for the smallest cut that still fails."""
