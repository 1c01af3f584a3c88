"""Shows a graph as a listing or as a picture. Nothing here needs the graph to be valid."""
