"""Lets an observer see the graphs that a program builds and executes with `cudnn.pygraph`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from graphjson._backends.cudnn.frontend import private

#: Every way to a plan passes through one of these.
_BUILDING = ("validate", "build_operation_graph")
_EXECUTING = ("execute", "execute_plan_at_index")


class Execution(NamedTuple):
    """One call of a pygraph's `execute`, with its arguments by name."""

    pygraph: Any
    arguments: Mapping[str, Any]

    def buffers(self) -> dict[int, Any]:
        """Returns the variant pack by uid, with the tensors that the pygraph has bound itself."""
        pack, uids = self.arguments["tensor_dict"], self.arguments.get("tensor_uids")
        if uids is not None:
            pack = dict(zip(uids, pack, strict=True))
        return private.buffers_by_uid(self.pygraph, pack)

    def stream(self, device: int) -> int:
        return private.stream_of(self.pygraph, self.arguments.get("handle"), device)

    def plan_name(self) -> str | None:
        """Names the plan that the call launches: one of cuDNN's engines, or one of the frontend's Python engines."""
        pygraph, index = self.pygraph, self.arguments.get("index")
        if index is None and (index := private.built_plan_index(pygraph)) is None:
            return None  # the call builds it
        return str(pygraph.get_plan_name_at_index(index)) if index < pygraph.get_execution_plan_count() else None

    @property
    def overrides_shapes(self) -> bool:
        return bool(self.arguments.get("override_uids") or self.arguments.get("kwargs", {}).get("override_uids"))


class Observer(Protocol):
    def building(self, pygraph: Any) -> None:
        """Is called before the frontend checks a graph, which it may refuse or crash on."""

    def executing(self, execution: Execution) -> Callable[[], None] | None:
        """Is called before a launch, and may return a function to call after it."""


@contextlib.contextmanager
def intercepting(observer: Observer) -> Iterator[None]:
    """Wraps methods of the class, so that it does not matter how or when the program imported it."""
    import cudnn

    is_open = True

    def building(method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(pygraph: Any, *arguments: Any, **keywords: Any) -> Any:
            if is_open:
                observer.building(pygraph)
            return method(pygraph, *arguments, **keywords)

        return wrapper

    def executing(method: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(method)

        def wrapper(pygraph: Any, *arguments: Any, **keywords: Any) -> Any:
            after = None
            with contextlib.suppress(TypeError):  # the method itself reports a wrong call
                call = signature.bind(pygraph, *arguments, **keywords)
                call.apply_defaults()
                after = observer.executing(Execution(pygraph, call.arguments)) if is_open else None
            result = method(pygraph, *arguments, **keywords)
            if after:
                after()
            return result

        return wrapper

    originals = {name: getattr(cudnn.pygraph, name) for name in _BUILDING + _EXECUTING}
    wrappers = {n: functools.wraps(m)((building if n in _BUILDING else executing)(m)) for n, m in originals.items()}
    for name, wrapper in wrappers.items():
        setattr(cudnn.pygraph, name, wrapper)
    try:
        yield
    finally:
        is_open = False  # the program may still hold a bound method, or have wrapped ours
        for name, wrapper in wrappers.items():
            if getattr(cudnn.pygraph, name) is wrapper:
                setattr(cudnn.pygraph, name, originals[name])
