"""Plumbing for files, processes and imports that knows nothing of graphs."""
