"""The tensor table of a graph in cuDNN's own log."""

import re
import struct
from itertools import count
from typing import Any, get_args

from graphjson._diagnostics import quote
from graphjson._importers.opgraph.fields import Fields, Untranslatable
from graphjson._ir import DataType, Tensor
from graphjson._ir.dtypes import INT64_MAX, INTEGERS, Reordering
from graphjson._ir.scalars import SCALAR_TYPES, Constant, hex_bits
from graphjson._ir.tensor import DEFAULT_ALIGNMENT

_UID = re.compile(r"-?[0-9]{1,19}")


class TensorTable:
    """Holds tensors by the names in the log, which are their uids."""

    def __init__(self) -> None:
        self._by_name: dict[str, tuple[Any, Tensor]] = {}
        self._added: list[Tensor] = []

    def __getitem__(self, name: object) -> Tensor:
        if str(name) not in self._by_name:
            raise Untranslatable(f"the tensor {quote(str(name))} is not in the graph's table")
        return self._by_name[str(name)][1]

    def add(self, entry: Any) -> Tensor:
        """Reads an entry. Ragged offsets and the tensors of a subgraph may be listed more than once."""
        fields = Fields(entry, "a tensor")
        name = fields.take("name", str)
        fields.owner = f"tensor {name}"
        if name not in self._by_name:
            tensor = self._read(name, fields)
            self._by_name.setdefault(name, (entry, tensor))
        if self._by_name[name][0] != entry:
            raise fields.refuse("two different tensors have this uid")
        return self[name]

    def new(self, tensor: Tensor) -> Tensor:
        """Adds a tensor that the log does not have."""
        self._added.append(tensor)
        return tensor

    def number_new(self) -> None:
        """Gives the new tensors uids above those in the log."""
        logged = {tensor.uid or 0 for _, tensor in self._by_name.values()}
        start = max(logged, default=0) + 1
        free = (uid for uid in count(start if start < INT64_MAX // 2 else 1) if uid not in logged)
        for tensor in self._added:
            tensor.uid = next(free)

    def _read(self, name: str, fields: Fields) -> Tensor:
        if not _UID.fullmatch(name) or abs(int(name)) > INT64_MAX:
            raise fields.refuse("its name is not a uid")
        data_type = fields.data_type("dataType")
        if (lanes := fields.take("vectCount", int, 1)) != 1:
            raise fields.refuse(f"graph JSON cannot express a vectorized axis (vectCount {lanes})")
        fields.ignore("vectDim")
        tensor = Tensor(
            fields.integers("dim"),
            fields.integers("stride"),
            data_type,
            uid=int(name),
            is_virtual=fields.take("isVirtual", bool),
            is_pass_by_value=fields.take("isByValue", bool, False),
            reordering_type=fields.choice("reordering", "CUDNN_TENSOR_REORDERING_", get_args(Reordering), "NONE"),
            scalar=_constant(fields, data_type) if fields.take("hasConstValue", bool, False) else None,
            ragged_offset_multiplier=fields.take("raggedOffsetMultiplier", int, 1),
            alignment=fields.take("ptrAlignment", int, DEFAULT_ALIGNMENT),
        )
        if not tensor.dim or len(tensor.dim) != len(tensor.stride):
            raise fields.refuse('"dim" and "stride" must have one entry for each axis')
        if len(offsets := fields.take("isRagged", list, [])) > 1:
            raise fields.refuse('"isRagged" lists several offsets')
        tensor.ragged_offset = self.add(offsets[0]) if offsets else None
        fields.finish()
        return tensor


def _constant(fields: Fields, data_type: DataType) -> Constant:
    if data_type not in SCALAR_TYPES:
        raise fields.refuse(f"graph JSON has no constants of type {data_type}")
    value = fields.take("constValue", int) if data_type in INTEGERS else fields.take("constValue", float)
    try:
        # A BFLOAT16 is the upper half of a FLOAT.
        raw = hex_bits("FLOAT", value)[:4] if data_type == "BFLOAT16" else hex_bits(data_type, value)
    except (OverflowError, struct.error):
        raise fields.refuse(f"the constant {value} does not fit in {data_type}") from None
    return Constant(data_type, raw)
