"""Operating-system plumbing that knows nothing of graphs."""
