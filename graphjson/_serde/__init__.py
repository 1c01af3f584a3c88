"""Reads and writes graphs as JSON. It holds the document models, the reader, the writer and the schema."""
