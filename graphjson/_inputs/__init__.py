"""Work on a graph's tensor values: checking index inputs, making random inputs, and comparing outputs."""
