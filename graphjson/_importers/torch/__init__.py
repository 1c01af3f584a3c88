"""Makes graphs from the calls of a PyTorch program. Only this package imports PyTorch, and `graphs` does not."""
