"""Executing a resolved graph: storage, inputs and comparison once for every backend, and the backends.

Arrays pass between these modules in host form: the tensor's NumPy type, with one array element for each element of the
tensor. A dense tensor has shape `dim`, in logical order; a ragged one is its packed buffer, flat.
"""
