"""Shrink a production graph until the reference can check it: python shrink_attention.py LARGE.json SMALL.json"""

import sys

import graphjson

graph = graphjson.load(sys.argv[1])
graph.shrink(batch=2, length=64)
graphjson.dump(graph, sys.argv[2])

for tensor in graph.inputs:
    print(tensor.name, list(tensor.dim))
