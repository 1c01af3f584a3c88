"""Graphs as JSON: the document models, the reader, the writer and the schema."""
