"""Makes documents from what other programs write."""
