"""The two ways to execute a graph, cuDNN and the NumPy reference, behind one interface."""
