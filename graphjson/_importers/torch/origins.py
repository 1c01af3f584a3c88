"""Finds the module and the line that a call comes from."""

import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

_LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/"
_MODULE_CALL = torch.nn.Module._call_impl.__code__
#: The forward calls whose backward pass can still be named.
_MOST_FORWARD_CALLS = 2**14


class Origin(NamedTuple):
    module: str = ""
    line: str = ""
    #: Tells apart the calls of one compiled function, which share the rest.
    generated_line: int = 0

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.module, self.line))) or "an unknown place"


_names: dict[int, tuple[str, object]] = {}
_forward_calls: OrderedDict[int, Origin] = OrderedDict()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _shown(file: str) -> str | None:
    """Shortens the path of one of the user's files. A library's is empty, and a generated one's is None."""
    if file.startswith("<eval_with_key") or "torchinductor" in file:
        return None
    if file.startswith(_LIBRARIES):
        return ""
    return file.rpartition("site-packages/")[2].removeprefix(f"{Path.cwd()}/")


def _here() -> Origin:
    module, line, generated = "", "", 0
    for frame in _frames():
        if frame.f_code is _MODULE_CALL:
            module = module or _name(frame.f_locals["self"])
        elif not line and (file := _shown(frame.f_code.co_filename)) != "":
            line, generated = (f"{file}:{frame.f_lineno}", generated) if file else ("", generated or frame.f_lineno)
        if module and line:
            break
    return Origin(module, line, generated)


def _name(module: Any) -> str:
    """Names a module as the outermost one did when it was first called, so that a recomputation keeps the name."""
    if (key := id(module)) not in _names:
        *_, root = (frame.f_locals["self"] for frame in _frames() if frame.f_code is _MODULE_CALL)
        path, kind = next((name for name, each in root.named_modules() if each is module), ""), type(module).__name__
        _names[key] = f"{path} ({kind})" if path else kind, weakref.ref(module, lambda _: _names.pop(key, None))
    return _names[key][0]


def locate(*, is_backward: bool) -> Origin:
    """Returns the origin of the present call. That of a backward call is the origin of its forward call."""
    here = _here()
    if is_backward:
        node = torch._C._current_autograd_node()
        forward = _forward_calls.get(node._sequence_nr(), here) if node else here
        return forward._replace(generated_line=here.generated_line)
    number = torch.autograd._get_sequence_nr() - 1  # autograd has just made the call's node, if it makes one
    if torch.is_grad_enabled() or number not in _forward_calls:
        _forward_calls[number] = here
        if len(_forward_calls) > _MOST_FORWARD_CALLS:
            _forward_calls.popitem(last=False)
    return here


def is_compiled_for_training() -> bool:
    """Returns whether compiled code is running that has a backward pass. Its tensors do not show that."""
    codes = (frame.f_code for frame in _frames())
    return any(code.co_name in ("forward", "backward") and "_aot_autograd" in code.co_filename for code in codes)
