"""Look at a value inside a fused graph, and cut out the part that follows it."""

import numpy as np

import graphjson

g = graphjson.Graph()
x = g.tensor([2, 8, 16, 16], "x", layout="NHWC")
w = g.tensor([4, 8, 3, 3], "w", layout="NHWC")
features = g.conv_fprop(x, w, padding=1)
y = g.output(g.relu(features * 0.5 - 1), "y")

g.output(features, "features")
inputs = {"x": np.ones(x.dim, np.float32), "w": np.ones(w.dim, np.float32)}
whole = graphjson.run(g, inputs, backend="reference")
print("a corner and a centre:", whole["features"][0, 0, 0, 0], whole["features"][0, 0, 8, 8])

epilogue = g.subgraph(inputs=[features], outputs=[y])
part = graphjson.run(epilogue, {"features": whole["features"]}, backend="reference")
print("the epilogue alone agrees:", np.array_equal(part["y"], whole["y"]))
