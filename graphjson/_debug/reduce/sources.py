"""Says whose data each input of a case is. `reduce` stores this with the inputs, so that `repro` can say it too."""

from collections.abc import Iterator

from pydantic import BaseModel

from graphjson._arrays.binding import inputs_of, keys_of
from graphjson._debug.reduce.blanking import Blanker, Filling
from graphjson._diagnostics import abridged, listing, quote
from graphjson._ir import Graph, Tensor

_MOST_NAMED = 12


class Sources(BaseModel, frozen=True):
    """Inputs by uid. One in neither list was computed from others, by a forward pass or by nodes that were cut away."""

    given: list[int | None] = []
    random: list[int | None] = []
    #: What the elements hold that the call does not read, in the inputs that have some and are not random.
    unread: dict[int, Filling] = {}

    def private(self, graph: Graph) -> list[Tensor]:
        """Returns the inputs that may hold the user's data."""
        return [tensor for tensor in inputs_of(graph) if self.given and tensor.uid not in self.random]

    def after(self, blanker: Blanker) -> "Sources":
        """An original value stays declared, even if a cut has since moved it to where the call reads it."""
        kept = {uid: filling for uid, filling in self.unread.items() if filling is not Filling.ZEROS}
        new = {
            t.uid or 0: filling
            for t, filling in blanker.fillings.items()
            if kept.get(t.uid or 0) is not Filling.ORIGINAL
        }
        return self.model_copy(update={"unread": kept | new})

    def describe(self, graph: Graph) -> Iterator[str]:
        inputs, known = inputs_of(graph), {*self.given, *self.random}
        others = "computed from the original run's data" if self.given else "computed from random inputs"
        groups = {
            "data of the original run": [tensor for tensor in inputs if tensor.uid in self.given],
            "random": [tensor for tensor in inputs if tensor.uid in self.random],
            others: [tensor for tensor in inputs if tensor.uid not in known],
        }
        yield from (f"{what}: {_named(graph, tensors)}" for what, tensors in groups.items() if tensors)

    def describe_unread(self, graph: Graph) -> Iterator[str]:
        for filling in Filling:
            if tensors := [tensor for tensor in inputs_of(graph) if self.unread.get(tensor.uid or 0) is filling]:
                yield f"the elements of {_named(graph, tensors)} that the call does not read hold {filling.value}"


def _named(graph: Graph, tensors: list[Tensor]) -> str:
    keys = keys_of(graph)
    return listing(abridged([quote(keys[tensor]) for tensor in tensors], _MOST_NAMED))
