"""The intermediate representation: tensors, nodes and graphs. It knows nothing of JSON or NumPy."""
