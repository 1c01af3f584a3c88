"""Goes through the tiles of an attention node, and assembles its outputs from each tile's share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphjson._arrays.rounding import Array, store
from graphjson._ir import DataType, Port, Role, type_of
from graphjson._ops.attention import token_axis
from graphjson._ops.attention.ports import DBIAS, KEYS, QUERIES
from graphjson._reference.kernels import ROWS, Values, amax, sum_to
from graphjson._reference.tiles import Problem, Tile, Tokens, is_logarithm


def sweep(
    problem: Problem, outputs: tuple[Port, ...], compute: Callable[[Problem, Tile], Values], *, squared: bool = False
) -> dict[str, Any]:
    """Returns those of the outputs that the node has, given a function that computes a tile's share of each.

    With `squared`, the shares are squares of error bounds, and the bounds are returned.
    """
    ports = [port for port in outputs if port in problem.node]
    assembly = _Assembly(problem, ports, squared)
    data = [port for port in ports if port.role is Role.DATA]

    def shares_of(tile: Tile) -> dict[Port, Any]:
        shares = compute(problem, tile)
        if not all(np.isfinite(shares[port].sum()) for port in data if port in shares):
            shares = compute(problem, replace(tile, is_careful=True))
        # The share of dBias is dS, in scratch memory.
        return {port: shares[port].copy() if port == DBIAS else shares[port] for port in ports if port in shares}

    for tile, shares in problem.map_tiles(shares_of, problem.node.tag):
        assembly.add(tile, shares)
    return assembly.finish()


class _Assembly:
    """Rounds rows into the outputs as soon as they are complete, so that no output is held in float64."""

    def __init__(self, problem: Problem, ports: list[Port], squared: bool) -> None:
        self.problem, self.ports, self.squared = problem, ports, squared
        self._results: dict[str, Any] = {}
        for port in ports:
            fill = -math.inf if is_logarithm(port) and not squared else 0
            self._results[port] = problem.allocate(port, self._type(port), fill)
        #: The sums so far for one sequence and head of dK and of dV.
        self._sums: dict[Port, tuple[tuple[int, int], Array]] = {}

    def add(self, tile: Tile, shares: Mapping[Port, Any]) -> None:
        for port, share in shares.items():
            if token_axis(port) is QUERIES:
                self._write(port, tile.sequence, tile.head, tile.rows, share)
            elif token_axis(port) is KEYS:
                self._sum_for(port, tile)[tile.keys] += share
            elif port.role is Role.SCALE:  # an amax
                self._results[port] = np.fmax(self._results[port], share)
            elif ROWS not in self.problem.x:
                place = tile.within(self._results[port])
                place += sum_to(np.atleast_2d(share), place.shape)

    def finish(self) -> dict[str, Any]:
        for port in list(self._sums):
            self._flush(port)
        totals = (port for port in self.ports if self.squared and not token_axis(port) and port.role is not Role.SCALE)
        return self._results | {port: np.sqrt(self._results[port]) for port in totals}

    def _type(self, port: Port) -> DataType:
        return "DOUBLE" if not token_axis(port) else "FLOAT" if self.squared else type_of(self.problem.node[port])

    def _sum_for(self, port: Port, tile: Tile) -> Array:
        place = tile.sequence, self.problem.head_of(port, tile.head)
        if port in self._sums and self._sums[port][0] != place:
            self._flush(port)
        if port not in self._sums:
            shape = self.problem.length(port, tile.sequence), self.problem.node[port].dim[3]
            self._sums[port] = place, np.zeros(shape, order="C" if ROWS in self.problem.x else "F")  # as the shares are
        return self._sums[port][1]

    def _flush(self, port: Port) -> None:
        (sequence, head), total = self._sums.pop(port)
        if ROWS in self.problem.x:
            rows = np.flatnonzero(total.any(1))
            self._write(port, sequence, head, rows, total[rows])
        else:
            self._write(port, sequence, head, slice(len(total)), total)

    def _write(self, port: Port, sequence: int, head: int, rows: Tokens, values: Array) -> None:
        problem, values = self.problem, np.sqrt(values) if self.squared else values
        if problem.op.is_fp8 and port.role is Role.DATA:
            self._results[f"Amax_{port}"] = max(self._results.get(f"Amax_{port}", 0), amax(values))
        if problem.is_scaled and port in problem.node.inputs:  # the O of a backward node
            values = values / problem.descale(port, sequence, head)
        elif problem.is_scaled and port.role is Role.DATA:
            values = values * problem.x[f"Scale_{port}"].item()
        self._results[port][sequence][head, rows] = store(values, self._type(port))
