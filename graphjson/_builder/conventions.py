"""Maps a node kind's declaration to a method's parameters and results, for the generator and for the builder."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from graphjson._ir import Op, Port, Role, Tensor

#: It takes the Graph and a tensor.
ScoreMod = Callable[[Any, Tensor], Tensor]

#: cudnn-frontend's names for these attributes. A port states its own.
_RENAMED = {"relu_lower_clip": "lower_clip", "relu_upper_clip": "upper_clip", "relu_lower_clip_slope": "negative_slope"}


def parameter(name: str) -> str:
    """Returns the parameter for a port or an attribute: `FirstTokenOffset` gives `first_token_offset`."""
    return (name.parameter if isinstance(name, Port) else _RENAMED.get(name)) or _snake_case(name)


@cache
def _snake_case(name: str) -> str:
    return re.sub("(?<=[a-z]{2})(?=[A-Z])|(?<=[a-z]K)(?=[A-Z])", "_", name).lower()


@cache
def returned(kind: type[Op]) -> tuple[Port, ...]:
    """Returns the output ports that the kind's method returns, in order."""
    return tuple(port for port in kind.outputs if not port.on_request)


@cache
def data_outputs(kind: type[Op]) -> tuple[Port, ...]:
    """Returns the outputs that `data_type` applies to. The others, such as statistics, are FLOAT."""
    ports = returned(kind)
    return ports if len(ports) == 1 else tuple(port for port in ports if port.role is Role.DATA)
