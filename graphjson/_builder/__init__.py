"""Building and editing graphs in Python."""
