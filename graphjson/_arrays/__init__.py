"""The handling of arrays that every backend shares: binding, rounding, ragged packing, storage and tensor files.

Arrays pass between these modules in host form: the tensor's NumPy type, with one array element for each element of the
tensor. A dense tensor has shape `dim`, in logical order; a ragged one is its packed buffer, flat.
"""
