"""Reads the `ConvolutionParams` text, which PyTorch adds to a cuDNN error, as a convolution."""

import re
from dataclasses import dataclass, field
from typing import Any

from graphjson._diagnostics import listing
from graphjson._importers.logs.writers import Writers
from graphjson._importers.opgraph import Translation, translate
from graphjson._ir.strides import channels_last, row_major

KEYWORD = "ConvolutionParams"

#: The lines that one such text may take, counted generously for ranks that write theirs at the same time.
_MOST_LINES = 512
_SECTION = re.compile(r"(input|output|weight): (?:Tensor|Filter)Descriptor")
_VALUE = re.compile(
    r"\b(memory_format|data_type|padding|stride|dilation|groups|type|tensor_format|dimA|strideA) = ([\w\[\], ]*)"
)
_DIRECTION = re.compile(r"(Forward|Backward data|Backward filter) algorithm|(grad_input|grad_weight): ")
_REQUIRED = (
    "data_type", "padding", "stride", "dilation", "groups", "input type", "input dimA", "input strideA",
    "output type", "output dimA", "output strideA", "weight type", "weight dimA",
)  # fmt: skip
#: cuDNN's operation for each direction, and its keys for PyTorch's input, weight and output.
_FORWARD = ("FORWARD", "X", "W", "Y")
_OF_INPUT, _OF_WEIGHT = ("BACKWARD_DATA", "dX", "W", "dY"), ("BACKWARD_FILTER", "X", "dW", "dY")
_OPERATIONS = {
    "Forward": _FORWARD, "Backward data": _OF_INPUT, "grad_input": _OF_INPUT,
    "Backward filter": _OF_WEIGHT, "grad_weight": _OF_WEIGHT,
}  # fmt: skip


@dataclass
class ConvolutionText:
    """The values of one text."""

    line: int
    writer: int
    values: dict[str, str] = field(default_factory=dict)
    section: str = ""
    direction: str = ""
    is_mixed: bool = False

    def problem(self) -> str:
        """Says why the values do not describe one convolution, if they do not."""
        if self.is_mixed:
            return "is mixed with that of another process"
        if missing := [key for key in _REQUIRED if key not in self.values]:
            return f"is truncated; it lacks {listing(missing)}"
        if not self.values["groups"].isdecimal() or len(self._integers("weight dimA")) != len(
            self._integers("input dimA")
        ):
            return "is truncated, or has a value that is not a number"
        return ""

    def translation(self) -> Translation:
        """Restates the values as cuDNN's own log would, and translates that."""
        values, notes = self.values, []
        operation, *keys = _OPERATIONS.get(self.direction, _FORWARD)
        if not self.direction:
            notes.append("The text does not say which pass failed; the forward convolution is written.")
        layout = values.get("weight tensor_format") or values.get("memory_format", "")
        if not layout:
            notes.append("The text lacks the filter's layout; it is taken to be NCHW.")
        weight = tuple(self._integers("weight dimA"))
        filter_stride = (channels_last if "NHWC" in layout or "ChannelsLast" in layout else row_major)(weight)
        tensors = [
            {
                "name": str(uid),
                "dataType": values[f"{name} type"],
                "dim": self._integers(f"{name} dimA"),
                "stride": list(filter_stride) if name == "weight" else self._integers(f"{name} strideA"),
                "isVirtual": False,
            }
            for uid, name in enumerate(("input", "weight", "output"), 1)
        ]
        node: dict[str, Any] = {
            "operation": f"CONVOLUTION_{operation}",
            "mode": "CUDNN_CROSS_CORRELATION",
            "mathPrec": "CUDNN_DATA_DOUBLE" if "DOUBLE" in values["data_type"] else "CUDNN_DATA_FLOAT",
            "groupCount": self._integers("groups")[0],
            **dict(zip(keys, "123", strict=True)),
        }
        # PyTorch prints three entries whatever the number of spatial axes.
        for key, name in (("pad", "padding"), ("stride", "stride"), ("dilation", "dilation")):
            node[key] = self._integers(name)[: len(weight) - 2]
        translation = translate({"tensors": tensors, "nodes": [node]})
        translation.notes += notes
        return translation

    def _integers(self, key: str) -> list[int]:
        return [int(digits) for digits in re.findall(r"\d{1,20}", self.values[key])]


class ConvolutionReader:
    """Needs every line while `is_open`."""

    def __init__(self, writers: Writers) -> None:
        self._writers = writers
        self.is_open = False
        self._first_line = 0
        #: The lines of the headings whose first value has not come yet.
        self._unstarted: list[int] = []
        self._by_source: dict[int, ConvolutionText] = {}

    def read(self, number: int, line: str) -> list[ConvolutionText]:
        """Returns the texts that end with this line."""
        if KEYWORD in line:
            self.is_open, self._first_line = True, number
            self._unstarted = [*self._unstarted[-_MOST_LINES:], number]
        elif number > self._first_line + _MOST_LINES:
            return self.finish()
        if not (found := _VALUE.search(line) or _SECTION.search(line) or _DIRECTION.search(line)):
            return []
        source, ended = self._writers.of(line[: found.start()]), []
        text = self._by_source.get(source)
        if self._unstarted and found[1] in ("memory_format", "data_type") and not (text and len(text.values) == 1):
            ended = [text] if text and not text.direction else []
            # With several texts under way and no prefix to tell them apart, their values would mix.
            is_mixed = bool(text and text.problem() and number - text.line < len(_REQUIRED))
            text = self._by_source[source] = ConvolutionText(self._unstarted.pop(0), source, is_mixed=is_mixed)
        if text is None or text.direction:
            return ended
        if found.re is _SECTION:
            text.section = found[1]
        elif found.re is _DIRECTION:
            text.direction = found[1] or found[2]
            ended.append(text)
        else:
            key = f"{text.section} {found[1]}".strip()
            text.is_mixed |= key in text.values and bool(text.problem())
            text.values.setdefault(key, found[2].strip())
        return ended

    def finish(self) -> list[ConvolutionText]:
        texts, self._by_source, self.is_open = (
            [text for text in self._by_source.values() if not text.direction],
            {},
            False,
        )
        self._unstarted = []
        return texts
