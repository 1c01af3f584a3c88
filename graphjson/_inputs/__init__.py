"""A graph's inputs: checks on their values, random ones, and the elements that mean nothing."""
