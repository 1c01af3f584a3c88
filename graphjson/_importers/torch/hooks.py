"""Lets observers see PyTorch's attention and convolutions, on every thread and inside compiled code.

Each operator gets a kernel at the dispatcher's last stop before the device, which passes the call on unchanged.
Autocast, autograd and tensor subclasses have had their turn by then, and no other operator is touched. A dispatch mode
would not do: it slows every operator, and PyTorch takes other paths while one is active.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from graphjson._importers.torch import calls, flex_calls, math_backward
from graphjson._importers.torch.calls import Arguments, Call, CallReader, NoGraph, Values
from graphjson._importers.torch.origins import Origin, locate
from graphjson._importers.torch.values import unnoticed
from graphjson._os.imports import when_imported

#: Takes the outputs of a call.
After = Callable[[Values], None]

_OLDEST = (2, 8)
_Key = torch._C.DispatchKey
_TO_THE_DEVICE = torch._C._dispatch_keyset_full_after(_Key.BackendSelect)
#: The math backend is made of other operators, so autograd never lets it reach a device. One kernel serves all keys.
_MATH_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMeta", "AutogradNestedTensor")
_TO_THE_COMPOSITE = torch._C.DispatchKeySet(_Key.CPU)


class CallObserver(Protocol):
    wants_values: bool

    def calling(self, call: Call, origin: Origin) -> After:
        """Is called before the kernel starts."""

    def missing(self, what: str, origin: Origin) -> None:
        """Is called for a call that has no graph."""

    def failing(self, error: Exception) -> None:
        """Is called when watching itself goes wrong."""


class _Thread(threading.local):
    #: Whether a call is under way, so that the operators which it calls are no calls of their own.
    is_inside = False
    #: Ends that call early, with the result of an inner operator.
    end: Callable[[Any], None] | None = None
    seen = 0


_thread, _observers = _Thread(), list[CallObserver]()
_installed = contextlib.ExitStack()


@contextlib.contextmanager
def observing(observer: CallObserver) -> Iterator[None]:
    if calls.RELEASE < _OLDEST:
        raise RuntimeError(f"PyTorch {torch.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}")
    _observers.append(observer)
    try:
        if len(_observers) == 1:
            _register({**dict.fromkeys(calls.UNREAD), **calls.READERS})
            _installed.enter_context(when_imported(calls.VARLEN_MODULE, _guarded()(lambda: _register(calls.VARLEN))))
            _installed.enter_context(when_imported("torch._higher_order_ops.flex_attention", _watch_flex_attention))
        yield
    finally:
        _observers.remove(observer)
        if not _observers:
            _installed.close()


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    """Hides our own operators from the program, and our own faults too."""
    try:
        with unnoticed():
            yield
    except Exception as error:
        for observer in _observers:
            observer.failing(error)


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile out of a function and of all that it calls, without importing the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _register(readers: dict[str, Any]) -> None:
    libraries: dict[str, Any] = {}
    for name, reader in readers.items():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if op := getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None):
            if namespace not in libraries:
                libraries[namespace] = _installed.enter_context(torch.library._scoped_library(namespace, "IMPL"))
            for key in ("BackendSelect", *(_MATH_KEYS if name == calls.MATH else ())):
                kernel = _kernel(name, op, reader, is_composite=key in _MATH_KEYS)
                libraries[namespace].impl(op, kernel, key, with_keyset=True)


def _kernel(name: str, op: Any, reader: CallReader | None, *, is_composite: bool) -> Callable[..., Any]:
    defaults = {calls.usual_name(each.name): each.default_value for each in op._schema.arguments}

    def kernel(keyset: Any, *arguments: Any, **keywords: Any) -> Any:
        onward = _TO_THE_COMPOSITE if is_composite else keyset & _TO_THE_DEVICE
        if _thread.is_inside:
            result = op.redispatch(onward, *arguments, **keywords)
            if name in calls.BEFORE_BIAS and _thread.end:
                _thread.end(result)
            return result
        named = defaults | dict(zip(defaults, arguments, strict=False))
        named |= {calls.usual_name(key): value for key, value in keywords.items()}
        return _watch(name, reader, named, functools.partial(op.redispatch, onward, *arguments, **keywords))

    return _untraced(kernel)


def _watch(name: str, reader: CallReader | None, arguments: Arguments, run: Callable[[], Any]) -> Any:
    first = next(iter(arguments.values()))
    # Such a tensor gets this far only while it is traced, or on its way into the math backend.
    is_subclass = torch._C._dispatch_keys(first).has(_Key.Python)
    if is_subclass and (name != calls.MATH or type(first).__name__ == "FunctionalTensor"):
        return run()
    started: list[tuple[Call, After]] = []
    is_training, seen = torch.is_grad_enabled(), _thread.seen
    origin, unread = Origin(), "attention on nested tensors" if first.is_nested else calls.UNREAD.get(name)
    found: list[Call] = []
    with _guarded():
        with torch.set_grad_enabled(is_training):
            origin = locate(is_backward=name.endswith("_backward"))
            try:
                found = _read(reader, arguments, is_subclass=is_subclass) if reader else []
            except NoGraph as error:
                unread = str(error)
        started = _start(found, origin)

    wants_values = any(observer.wants_values for observer in _observers)

    def end(result: Any) -> None:
        _thread.end = None
        with _guarded() if wants_values else contextlib.nullcontext():  # only counting is left otherwise
            for call, after in started:
                after(call.outputs(result) if wants_values else {})

    first_node = torch.autograd._get_sequence_nr()
    _thread.is_inside, _thread.end = bool(found), end
    try:
        result = run()
        if found and _thread.end is not None:
            end(result)
    finally:
        _thread.is_inside, _thread.end = False, None
    if unread and _thread.seen == seen:
        _miss(unread, origin)
    if found and name == calls.MATH and result[0].requires_grad:
        with _guarded():
            begin = functools.partial(_start, origin=origin)
            math_backward.watch(found[0], arguments, result[0], first_node, wants_values, begin, _guarded)
    return result


def _read(reader: CallReader, arguments: Arguments, *, is_subclass: bool) -> list[Call]:
    if not is_subclass:
        found = reader(arguments)
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(next(iter(arguments.values())))
        return [call._replace(has_values=False) if is_wrapped or call.device.type == "meta" else call for call in found]
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    if any(type(each).__name__ != "FakeTensor" for each in tensors):
        raise NoGraph("math attention on a subclass of Tensor")
    if any(each._has_symbolic_sizes_strides for each in tensors):
        raise NoGraph("math attention that torch.compile traced with dynamic shapes")
    # Stand-ins keep the compiler from seeing the views that the reader takes.
    stand_ins = {
        key: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta", requires_grad=t.requires_grad)
        for key, t in arguments.items()
        if isinstance(t, torch.Tensor)
    }
    found = reader({**arguments, **stand_ins})
    return [call._replace(backend=math_backward.TRACED, device=tensors[0].device, has_values=False) for call in found]


def _start(found: list[Call], origin: Origin) -> list[tuple[Call, After]]:
    _thread.seen += len(found)
    return [(call, observer.calling(call, origin)) for call in found for observer in _observers]


def _miss(what: str, origin: Origin) -> None:
    _thread.seen += 1
    with _guarded():
        for observer in _observers:
            observer.missing(what, origin)


def _see_flex_attention(arguments: tuple[Any, ...]) -> None:
    origin, query = locate(is_backward=False), arguments[0]
    backend = "flex, traced" if type(query).__name__ == "FakeTensor" else "flex"
    try:
        found = [Call(form, backend, query.device, {}, dict, has_values=False) for form in flex_calls.forms(arguments)]
    except ValueError as error:
        _miss(str(error), origin)
    else:
        for _, after in _start(found, origin):
            after({})


@_guarded()
def _watch_flex_attention() -> None:
    from torch._higher_order_ops.flex_attention import FlexAttentionHOP as Operator

    original: Any = Operator.__call__

    def call(operator: Any, *arguments: Any, **keywords: Any) -> Any:
        if _thread.is_inside:  # each layer of the dispatcher calls it again
            return original(operator, *arguments, **keywords)
        is_training = torch.is_grad_enabled()
        if type(arguments[0]).__name__ != "FunctionalTensor":  # that is the compiler's second look at one call
            with _guarded(), torch.set_grad_enabled(is_training):
                _see_flex_attention(arguments)
        _thread.is_inside = True
        try:
            return original(operator, *arguments, **keywords)
        finally:
            _thread.is_inside = False

    Operator.__call__ = call
    _installed.callback(setattr, Operator, "__call__", original)
