"""What a graph means, apart from how it was written: its canonical form, and the differences between two."""
