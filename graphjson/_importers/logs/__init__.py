"""Takes graphs, and what happened to them, out of logs and of other text that people paste."""
