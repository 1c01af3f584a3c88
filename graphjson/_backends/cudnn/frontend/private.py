"""Holds every use of a name that cudnn-frontend does not export, and so may change in any release.

Each function spells out the names that it needs. One that is read with `getattr` and a default may be absent.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

#: No real GPU has this number, so the frontend's record of one is never touched.
_ABSENT_DEVICE = 2**20
#: Lets the frontend print a graph without asking a GPU what it is. It is not written into the document.
_ANY_ARCHITECTURE = 90


def compiled_bindings(cudnn: Any) -> Any:
    return cudnn._pybind_module


def lacking_name(bindings: Any) -> str | None:
    """Returns a name that compiling or launching needs, and that these bindings do not have."""
    needed = {
        bindings: ("backend_graph", "_raw_set_stream", "create_device_properties"),
        getattr(bindings, "backend_graph", None): ("_get_variant_pack_uids_sorted", "_execute"),
    }
    return next((name for owner, names in needed.items() for name in names if not hasattr(owner, name)), None)


def use_library(bindings: Any, library: Any) -> None:
    """Has the frontend call this `ctypes.CDLL` of cuDNN, and not the one that it would find."""
    bindings._set_dlhandle_cudnn(library._handle)


def set_stream(bindings: Any, handle: int, stream: int) -> None:
    bindings._raw_set_stream(handle, stream)


def new_compiled_graph(bindings: Any, **arguments: Any) -> Any:
    return bindings.backend_graph(**arguments)


def variant_pack_uids(lowered: Any) -> list[int]:
    return list(lowered._get_variant_pack_uids_sorted())


def launch_plan(lowered: Any, addresses: Mapping[int, int], workspace: int, handle: int) -> None:
    lowered._execute(addresses, workspace, handle)


def compiled_graph_of(pygraph: Any) -> Any:
    """Returns the compiled graph under a pygraph, or None if it has not been lowered."""
    return getattr(pygraph, "_lowered_graph", pygraph)  # before 1.27 there is no Python layer


def is_validated(pygraph: Any) -> bool:
    return bool(getattr(pygraph, "_is_validated", True))


def python_only_node(pygraph: Any) -> Any:
    """Returns a node that uses what only the frontend's Python engines know, or None."""
    return pygraph._unlowerable_node()


def lower_now(pygraph: Any) -> None:
    pygraph._ensure_lowered()


def lowered_twin(pygraph: Any, refusals: tuple[type[Exception], ...]) -> Any:
    """Lowers a copy of the pygraph, since lowering would fill in the original, freeze it and need a GPU."""
    twin = copy.copy(pygraph)
    tensors = twin._tensor_by_uid = {uid: copy.copy(tensor) for uid, tensor in pygraph._tensor_by_uid.items()}
    for tensor in tensors.values():
        tensor.owner = None

    def relinked(ports: dict[str, Any]) -> dict[str, Any]:
        return {key: tensor and tensors.get(tensor.uid, tensor) for key, tensor in ports.items()}

    twin._tensors = relinked(pygraph._tensors)
    twin._nodes = [copy.copy(node) for node in pygraph._nodes]
    for node in twin._nodes:
        node.inputs, node.outputs, node.params = relinked(node.inputs), relinked(node.outputs), dict(node.params)
    twin._cpp_graph_kwargs = {"sm_version": _ANY_ARCHITECTURE, **pygraph._cpp_graph_kwargs}
    twin._backend_handle_for_lowering = lambda _: None
    twin._backend_lowerable = lambda: False  # so that validating only infers
    # The graph that the frontend refuses is the one that a user most wants to see.
    with contextlib.suppress(*refusals):
        twin.validate()
    lowered = twin._lower_to_cpp()
    with contextlib.suppress(*refusals):
        lowered.validate()
    return lowered


def buffers_by_uid(pygraph: Any, pack: Any) -> dict[int, Any]:
    """Returns a variant pack by uid, with the tensors that the pygraph has bound itself."""
    return dict(pygraph._uid_to_data(pack))


def stream_of(pygraph: Any, handle: Any, device: int) -> int:
    return int(pygraph._resolve_stream(pygraph._handle if handle is None else handle, device) or 0)


def built_plan_index(pygraph: Any) -> int | None:
    return int(pygraph._plan_index) if pygraph._is_built else None


@contextlib.contextmanager
def imagined_device(**facts: object) -> Iterator[None]:
    """Has the Python layer build for a GPU with these facts, and not ask the driver."""
    from cudnn._device import device_info
    from cudnn.frost.device import build_device

    vars(device_info(_ABSENT_DEVICE)).update(facts)
    with build_device(_ABSENT_DEVICE):
        yield


def claiming_python_engine(pygraph: Any) -> str | None:
    """Names the first Python engine that is on by default and claims the graph."""
    from cudnn.engines.base import check_engine_support, decline_types

    for engine in pygraph._candidate_engines():
        with contextlib.suppress(*decline_types(), ValueError, RuntimeError):
            if validator := pygraph._python_native_validator():
                validator(pygraph)
            check_engine_support(engine, pygraph)
            return str(engine.name)
    return None
