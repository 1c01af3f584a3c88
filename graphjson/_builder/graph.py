"""The public Graph."""

from graphjson import _graph


class Graph(_graph.Graph):
    """Nodes linked by the tensors that they share."""
