"""cuDNN's plans on the simulated device.

Real cuDNN builds each plan, for the H100's profile, and the real frontend fills its variant pack. The reference then
computes the plan's graph, from the addresses in that pack and from nothing else.
"""

import ctypes
import os
import pickle
import threading
import weakref
from collections import namedtuple
from ctypes import POINTER, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from graphjson import _reference as reference
from graphjson._arrays.ragged import offsets_of, packing
from graphjson._arrays.sides import rows_in_use
from graphjson._arrays.storage import POISON, from_memory, lay_out, memory_size, to_memory
from graphjson._backends.cudnn.frontend import engines, libraries, targets
from graphjson._backends.cudnn.frontend.pygraph import from_pygraph
from graphjson._backends.cudnn.storage import plan_file
from graphjson._ir.dtypes import BITS
from graphjson._os.files import write_atomically
from graphjson._verify import resolve
from tests import store
from tests.backends.cudnn.support import bytes_at, h100
from tests.simulated.gpu import GPU, RELAXED, Capture, Failure, Fault, Misuse
from tests.simulated.hooks import c_function

#: The graph that each of the frontend's graphs was lowered from, by the id of the latter.
_graphs = {}
_launching = threading.local()
_OwnPlan = namedtuple("_OwnPlan", "lowered workspace_size")


def install():
    libraries.frontend()
    linked = sorted(map(str, libraries.mapped_files("libcudnn.so", f"libcudart.so.{libraries.load_cudnn().cuda}")))
    command = ["cc", "-w", "-shared", "-fPIC", "-xc", "-", "-xnone", "-Wl,--no-as-needed", *linked]
    path = store.shared_library(command, Path(__file__).with_name("shim.c").read_text())
    os.environ["CUDNN_FRONTEND_CUDART_LIB_NAME"] = path
    frontend, shim = libraries.frontend(), ctypes.CDLL(path)
    frontend._set_dlhandle_cudnn(shim._handle)
    functions = {
        "execute_plan": c_function(
            "cudnnBackendExecute", _execute, c_void_p, c_int64, POINTER(c_int64), POINTER(c_uint64), c_void_p
        ),
        "write_workspace": c_function("cudaMemsetAsync", _write_workspace, c_void_p, c_size_t, c_void_p),
    }
    for name, function in functions.items():
        c_void_p.in_dll(shim, name).value = ctypes.cast(function, c_void_p).value
    _build_for_the_profile(frontend, h100())
    _follow_graphs()
    _follow_pygraphs(h100())


def _build_for_the_profile(frontend, profile):
    """The shim's handles mean nothing to cuDNN, so what would be built with one is built for the profile."""
    new_graph, describe = targets.Target.new_graph, frontend.create_device_properties
    targets.Target.new_graph = lambda self, **context: new_graph(
        profile if "handle" in self.graph_arguments else self, **context
    )
    frontend.create_device_properties = lambda device: describe(profile.provenance if type(device) is int else device)
    deserialize = frontend.backend_graph.deserialize

    def restore_for_the_profile(self, *arguments, **options):
        if type(arguments[0]) is not int:
            return deserialize(self, *arguments, **options)
        handle, *rest = arguments
        deserialize(self, None, *rest, **options)
        if rest[2] if len(rest) > 2 else options.get("run_warmup", True):
            _warm_up(c_uint64.from_address(handle).value)
        return None

    frontend.backend_graph.deserialize = restore_for_the_profile


def _warm_up(stream):
    """What the frontend's warm-up of a restored plan does to the device. Its launch, which never runs, is left out."""
    own = GPU.stream(stream or GPU.new_stream())
    if own.capture:
        return
    own.capture = Capture(RELAXED)
    try:
        del GPU.allocations[GPU.allocate(1 << 20)]
    except Failure:
        raise RuntimeError("cudaMalloc failed") from None  # the frontend does not end the capture
    own.capture = None
    GPU.drain()


def _follow_graphs():
    """Notes which graph each plan computes, also across plan files, and which plan is being launched."""
    from graphjson._backends.cudnn.launch.executable import Executable

    ask, serialize, execute = engines._list_engines, engines.Built.serialize, Executable._execute

    def noting_ask(graph, target, any_implementation):
        lowered = ask(graph, target, any_implementation)
        _graphs[id(lowered)] = graph
        return lowered

    def noting_serialize(plan):
        blob = serialize(plan)
        write_atomically(store.path_for(blob, ".graph"), pickle.dumps(_graphs[id(plan.lowered)]))
        return blob

    def noting_restore(blob, engine, target):
        plan = engines.restore(blob, engine, target)
        _graphs[id(plan.lowered)] = pickle.loads(store.path_for(blob, ".graph").read_bytes())
        return plan

    def noting_execute(self, step, operands):
        _launching.plan, _launching.workspace = weakref.ref(step.plan), operands.scratch
        execute(self, step, operands)

    engines._list_engines, engines.Built.serialize = noting_ask, noting_serialize
    plan_file.restore, Executable._execute = noting_restore, noting_execute


def _follow_pygraphs(profile):
    """Does the same for the graphs that a program builds and launches itself, with `cudnn.pygraph`."""
    import cudnn

    from graphjson._backends.cudnn.launch.device import open_device

    construct, execute = cudnn.pygraph.__init__, cudnn.pygraph._execute

    def for_the_profile(self, *arguments, **options):
        construct(self, *arguments, **options)
        self._cpp_graph_kwargs, self._handle = profile.graph_arguments | self._cpp_graph_kwargs, None

    def noting_execute(self, pack, workspace=None, *arguments, **options):
        plan = vars(self).setdefault("_simulated", _OwnPlan(self._lowered_graph, self.get_workspace_size()))
        _graphs[id(plan.lowered)] = vars(self).get("_restored") or resolve(from_pygraph(self))
        _launching.plan, _launching.workspace = lambda: plan, self._workspace_extent(workspace)[0]
        with open_device():
            return execute(self, pack, workspace, *arguments, **options | {"_context_bound": True})

    def noting_deserialize(self, *arguments, deserialize=cudnn.pygraph.deserialize, **options):
        deserialize(self, *arguments, **options)
        if isinstance(blob := arguments[-1], bytes) and (path := store.path_for(blob, ".graph")).exists():
            vars(self)["_restored"] = pickle.loads(path.read_bytes())

    cudnn.pygraph.deserialize = noting_deserialize
    cudnn.pygraph.__init__, cudnn.pygraph._execute = for_the_profile, noting_execute
    cudnn.pygraph._backend_handle_for_lowering = lambda self, options: None


def _write_workspace(target, size, stream):
    GPU.enqueue(stream, lambda: GPU.bytes_at(target, size, "the frontend's part of the workspace"))


def _execute(stream, count, uids, pointers, _):
    plan, workspace, pack = (
        _launching.plan,
        _launching.workspace,
        dict(zip(uids[:count], pointers[:count], strict=True)),
    )
    graph, workspace_size = _as_cudnn_sees_it(_graphs[id(plan().lowered)], pack), plan().workspace_size
    scalars = {}
    for tensor in (*graph.inputs, *graph.outputs):
        address = pack.get(tensor.uid)
        if not address or tensor.is_pass_by_value == bool(GPU.room(address)):
            raise Misuse(f"the variant pack has {address} for {tensor}")
        if tensor.is_pass_by_value:
            scalars[tensor] = from_memory(graph, tensor, bytes_at(address, memory_size(graph, tensor, {})).copy())
        elif address % tensor.alignment:
            raise Misuse(f"{tensor} is misaligned")

    def run():
        if plan() is None:
            raise Fault("cuDNN's plan has been destroyed")
        GPU.bytes_at(workspace, workspace_size, "cuDNN's workspace").fill(POISON)
        _compute(graph, pack, dict(scalars))

    GPU.enqueue(stream, run)


def _as_cudnn_sees_it(graph, pack):
    """cuDNN reads a tensor densely if its offsets are not in the pack."""
    graph, _ = graph.clone()
    for tensor in graph.tensors:
        if tensor.ragged_offset and not tensor.ragged_offset.is_virtual and tensor.ragged_offset.uid not in pack:
            tensor.ragged_offset = None
    return graph


def _compute(graph, pack, arrays):
    for tensor in sorted(set(graph.inputs) - arrays.keys(), key=lambda tensor: len(offsets_of(tensor))):
        data = np.full(memory_size(graph, tensor, arrays), POISON, np.uint8)
        size = len(np.trim_zeros(_own_bytes(graph, tensor, arrays), "b"))
        data[:size] = GPU.bytes_at(pack[tensor.uid], size, f"the input {tensor}")
        arrays[tensor] = from_memory(graph, tensor, data)
    for tensor, array in reference.execute(graph, arrays).items():
        own = np.trim_zeros(_own_bytes(graph, tensor, arrays, rows_in_use(graph, arrays).get(tensor)), "b")
        target = GPU.bytes_at(pack[tensor.uid], own.size, f"the output {tensor}")
        np.copyto(target, to_memory(graph, tensor, array)[: own.size], where=own)


def _own_bytes(graph, tensor, arrays, rows=None):
    """Which bytes of a tensor's buffer hold its elements. The others may be another tensor's, or not allocated."""
    if tensor.reordering_type != "NONE" or BITS[tensor.data_type] < 8:
        return np.ones(memory_size(graph, tensor, arrays), bool)
    if tensor.ragged_offset:
        places = packing(tensor, arrays)
        elements = places.mask(places.size, rows)
    else:
        elements = lay_out(np.ones(tensor.dim, bool), tensor.stride)
    return np.repeat(elements, BITS[tensor.data_type] // 8)
