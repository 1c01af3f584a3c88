"""Reads the names that logs give cuDNN's engine configurations, such as eng2_k24=7."""

import re
from typing import NamedTuple, Self

#: The frontend's names for cuDNN's knobs, in the order of the numbers that an engine's name uses.
_KNOBS = """
    SPLIT_K SWIZZLE TILE_SIZE USE_TEX EDGE KBLOCK LDGA LDGB CHUNK_K SPLIT_H WINO_TILE MULTIPLY SPLIT_K_BUF TILEK STAGES
    REDUCTION_MODE CTA_SPLIT_K_MODE SPLIT_K_SLC IDX_MODE SLICED SPLIT_RS SINGLEBUFFER LDGC SPECFILT KERNEL_CFG WORKSPACE
    TILE_CGA TILE_CGA_M TILE_CGA_N BLOCK_SIZE OCCUPANCY ARRAY_SIZE_PER_THREAD NUM_C_PER_BLOCK SPLIT_COLS TILE_ROWS
    TILE_COLS LOAD_SIZE CTA_COUNT STREAM_K SPLIT_P_SLC TILE_M TILE_N WARP_SPEC_CFG SWAP_AB INPUT_TMA_ENABLE
    OUTPUT_TMA_ENABLE FULL_PRECISION_MATH
""".split()  # noqa: SIM905
#: The frontend joins the knobs with underscores, XLA puts them in braces, and cuDNN's own log spells them out.
_KNOB = re.compile(r"[_ ,{]+(?:k([0-9]{1,9})|(?:CUDNN_KNOB_TYPE_)?([A-Z][A-Z_]*))=(-?[0-9]{1,18})")
_ENGINE = re.compile(r"eng([0-9]{1,9})(?:\{?\})?")


def is_python_engine(name: str) -> bool:
    """Returns whether a plan's name, such as `sdpa_bwd_sm90[TILE_M=128]`, is of one of the frontend's own engines."""
    return bool(re.fullmatch(r"(?!eng\d|backend_heuristics)[a-z][a-z0-9]*(_[a-z0-9]+)+(\[[\w=, .-]*\])?", name))


class EngineName(NamedTuple):
    number: int
    #: The value of each knob that the name sets, by the knob's number.
    knobs: dict[int, int]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError for a text that names no engine of any cuDNN that graphjson knows."""
        if not (match := _ENGINE.fullmatch(_KNOB.sub("", text.strip()))):
            raise ValueError(f"{text!r} is not an engine's name, which looks like eng2 or eng2_k24=7")
        knobs = {}
        for number, name, value in _KNOB.findall(text):
            if name not in _KNOBS if name else int(number) >= len(_KNOBS):
                raise ValueError(f"cudnn-frontend lacks the knob {name or f'k{number}'}")
            knobs[_KNOBS.index(name) if name else int(number)] = int(value)
        return cls(int(match[1]), dict(sorted(knobs.items())))

    @staticmethod
    def settings(candidate: str) -> tuple[int, dict[str, int]]:
        """Returns the number and the known knobs of a name that cuDNN gave. A newer one may have more knobs."""
        knobs = ((int(number), int(value)) for number, _, value in _KNOB.findall(candidate) if number)
        match = _ENGINE.match(candidate)
        return int(match[1]) if match else -1, {_KNOBS[knob]: value for knob, value in knobs if knob < len(_KNOBS)}

    def __str__(self) -> str:
        return "_".join([f"eng{self.number}", *(f"k{knob}={value}" for knob, value in self.knobs.items())])

    def named_knobs(self) -> dict[str, int]:
        """Returns the knobs by their names in `cudnn.knob_type`."""
        return {_KNOBS[knob]: value for knob, value in self.knobs.items()}

    def admits(self, name: str) -> bool:
        """Returns whether a candidate is this engine, with the knobs that this name sets."""
        return set(str(self).split("_")) <= set(name.split("_"))


def is_same_plan(recorded: str, engines: list[str]) -> bool:
    """Returns whether these plans are the one that a log or a capture names."""
    try:
        return len(engines) == 1 and EngineName.parse(recorded).admits(engines[0])
    except ValueError:
        return False
