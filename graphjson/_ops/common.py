"""Ports that several families of node kinds share."""

from graphjson._ir import Port

X = Port("X", "The input.")
Y = Port("Y", "The result.")
DY = Port("DY", "The gradient of the forward result.")
DX = Port("DX", "The gradient of the forward input.")
