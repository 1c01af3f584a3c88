"""How a node kind's declaration becomes a method: shared by the generator of the methods and the code behind them."""

import re
from functools import cache

from graphjson._ir.op import Op
from graphjson._ops.traits import Scalars

#: Outputs that exist when the caller passes a tensor for them, as in cudnn-frontend.
PASSED_OUTPUTS = frozenset({"Max", "Sum_exp", "RNG_DUMP", "dBias", "DSINK_TOKEN"})

_DATA_OUTPUTS = frozenset({"Y", "C", "O", "DX", "dQ", "dK", "dV"})
_RENAMED = {
    "IN_0": "a",
    "IN_1": "b",
    "IN_2": "mask",
    "Max": "score_max",
    "Sum_exp": "score_sum_exp",
    "relu_lower_clip": "lower_clip",
    "relu_upper_clip": "upper_clip",
    "relu_lower_clip_slope": "negative_slope",
}


@cache
def parameter(name: str) -> str:
    """The parameter for a port or an attribute: `FirstTokenOffset` is `first_token_offset`, and `dO` is `do`."""
    return _RENAMED.get(name) or re.sub("(?<=[a-z]{2})(?=[A-Z])|(?<=[a-z]K)(?=[A-Z])", "_", name).lower()


@cache
def returned(kind: type[Op]) -> tuple[str, ...]:
    """The output ports that the kind's method returns, in order."""
    return tuple(port for port in kind.outputs.names if port not in PASSED_OUTPUTS)


@cache
def data_outputs(kind: type[Op]) -> tuple[str, ...]:
    """The outputs that `data_type` is for. The others are statistics or the like, and are FLOAT."""
    ports = returned(kind)
    return ports if len(ports) == 1 else tuple(port for port in ports if port in _DATA_OUTPUTS)


@cache
def scalar_ports(kind: type[Op]) -> frozenset[str]:
    """The ports that hold one element, and so take a Python number."""
    return frozenset(port for trait in kind.traits if isinstance(trait, Scalars) for port in trait.ports.split())
