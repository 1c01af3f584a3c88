"""Looks at the tensors of a call without making the host wait for the device."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from graphjson._importers.torch.calls import CUDNN, Call, Values
from graphjson._importers.torch.graphs import AttentionForm, is_keyed


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Hides operators from autograd, autocast, and any mode or transform of the program's."""
    c: Any = torch._C
    with (
        c.DisableTorchFunction(),
        c._DisableTorchDispatch(),
        c._DisableFuncTorch(),
        c._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def is_being_recorded(call: Call) -> bool:
    """Returns whether the call goes into a CUDA graph. Nothing runs then, and a copy would spoil the graph."""
    return call.device.type == "cuda" and bool(torch.cuda.is_current_stream_capturing())


def size_of(values: Values) -> int:
    return sum(each.nbytes for each in values.values() if isinstance(each, torch.Tensor))


def copied(values: Values, device: str | None = None) -> Values:
    return {name: _copy(each, device) if isinstance(each, torch.Tensor) else each for name, each in values.items()}


def _copy(tensor: torch.Tensor, device: str | None) -> torch.Tensor:
    if 0 not in tensor.stride():
        return tensor.to(device, copy=True)
    distinct = tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]
    return distinct.to(device, copy=True).expand(tensor.shape)


class Snapshot:
    """The tensors of a call, and a sum of its outputs that is finite if they are.

    A `late` one is looked at when the device has got that far. It holds copies, since the program may overwrite its
    own tensors by then, and compiled code does so without a trace.
    """

    def __init__(self, call: Call, outputs: Values, *, late: bool) -> None:
        self._form, self._backend = call.form, call.backend
        self._inputs, self._outputs = list(call.inputs), [name for name in outputs if name not in ("Seed", "Offset")]
        self._values, self._event = call.inputs | outputs, None
        first, *others = (_total(name, outputs[name]) for name in self._outputs)
        self._total = sum(others, first)
        if late:
            self._values = copied(self._values)
            self._total = self._total.to("cpu", non_blocking=True)
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(call.device))

    def is_ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def bad_output(self) -> str | None:
        """Names an output that holds NaN or infinity. This waits until the device has finished the call."""
        if self._event and not self.is_ready():
            self._event.synchronize()
        return None if abs(self._total.item()) < torch.inf else self._first_bad(self._outputs)

    def bad_input(self) -> str | None:
        return self._first_bad(self._inputs)

    def has_nan(self, name: str) -> bool:
        return bool(self._values[name].isnan().any())

    def _first_bad(self, names: Iterable[str]) -> str | None:
        for name in names:
            tensor = self._values[name]
            if not isinstance(tensor, torch.Tensor):
                continue
            if "cu_q" in self._values and tensor.dim() == 3:  # the rows past the last sequence may hold anything
                tensor = tensor[: int(self._values["cu_k" if is_keyed(name) else "cu_q"][-1])]
            is_mask = name == "bias" and isinstance(self._form, AttentionForm)
            if (tensor.isnan() if name == "Stats" else ~(tensor < torch.inf) if is_mask else ~tensor.isfinite()).any():
                return name
        return None

    def on_host(self) -> Values:
        return for_the_graph(self._form, self._backend, self._values)


def _total(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if name == "Stats":  # a row that sees no key is infinite
        return tensor.clamp(-1, 1).sum()
    return tensor.sum(dtype=torch.float32 if tensor.dtype == torch.float16 else None)


def for_the_graph(form: object, backend: str, values: Values) -> Values:
    """Returns tensors on the CPU, with the inputs that PyTorch derives for cuDNN, and in cuDNN's conventions."""
    found = {name: each.cpu() for name, each in values.items() if isinstance(each, torch.Tensor)}
    if not isinstance(form, AttentionForm):
        return found
    found["Attn_scale"] = torch.tensor([values["Attn_scale"]], dtype=torch.float32, device="cpu")
    for name in ("Seed", "Offset") if form.has_seed() else ():
        found[name] = found.get(name, torch.zeros(1, device="cpu")).flatten()[:1].long()
    if backend != CUDNN and "Stats" in found and "O" in found:  # for a row that sees no key, the others write 0 or +inf
        stats = found["Stats"]
        is_empty = ((stats == 0) | stats.isinf()) & (found["O"] == 0).all(-1, keepdim=True)
        found["Stats"] = stats.masked_fill(is_empty, -torch.inf)
    if form.packing:
        starts, (inputs, outputs) = {False: found.pop("cu_q"), True: found.pop("cu_k")}, form.operands()
        found |= {"Seq_q": starts[False].diff(), "Seq_kv": starts[True].diff()}
        for name, offsets in form.offsets().items():
            found[offsets] = starts[is_keyed(name)] * (inputs | outputs)[name].stride[0]
    return found
