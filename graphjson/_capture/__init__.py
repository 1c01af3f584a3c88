"""Watches a running program, and saves its graphs and tensors."""
