"""Reads the `ConvolutionParams` text, which PyTorch adds to a cuDNN error, as a convolution."""

import re
from dataclasses import dataclass, field

from graphjson._diagnostics import GraphError, listing
from graphjson._diagnostics.rules import legacy
from graphjson._importers.logs.writers import Writers
from graphjson._importers.opgraph import Translation
from graphjson._importers.torch.graphs import ConvolutionForm, Direction, Operand
from graphjson._ir import Dims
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
_DIRECTIONS: dict[str, Direction] = {
    "Backward data": "dgrad", "grad_input": "dgrad", "Backward filter": "wgrad", "grad_weight": "wgrad",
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
        ranks = {len(self._integers(f"{name} dimA")) for name in ("input", "weight")}
        if not self.values["groups"].isdecimal() or len(ranks) > 1:
            return "is truncated, or has a value that is not a number"
        return ""

    def translation(self) -> Translation:
        values, notes = self.values, []
        if not self.direction:
            notes.append("The text does not say which pass failed; the forward convolution is written.")
        layout = values.get("weight tensor_format") or values.get("memory_format", "")
        if not layout:
            notes.append("The text lacks the filter's layout; it is taken to be NCHW.")
        weight = self._integers("weight dimA")
        filter_stride = (channels_last if "NHWC" in layout or "ChannelsLast" in layout else row_major)(weight)
        x, w, y = (
            Operand(
                values[f"{name} type"].removeprefix("CUDNN_DATA_"),
                self._integers(f"{name} dimA"),
                filter_stride if name == "weight" else self._integers(f"{name} strideA"),
            )
            for name in ("input", "weight", "output")
        )
        # PyTorch prints three entries whatever the number of spatial axes.
        axes = len(weight) - 2
        padding, stride, dilation = (self._integers(key)[:axes] for key in ("padding", "stride", "dilation"))
        direction = _DIRECTIONS.get(self.direction, "fprop")
        try:
            return Translation(ConvolutionForm(direction, x, w, y, padding, stride, dilation).graph(), notes=notes)
        except (GraphError, ValueError) as error:
            reason = error.diagnostics[0].message if isinstance(error, GraphError) else str(error)
            return Translation.refused(legacy.UNTRANSLATABLE, reason)

    def _integers(self, key: str) -> Dims:
        return tuple(int(digits) for digits in re.findall(r"\d{1,20}", self.values[key]))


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
        texts = [text for text in self._by_source.values() if not text.direction]
        self.is_open, self._unstarted, self._by_source = False, [], {}
        return texts
