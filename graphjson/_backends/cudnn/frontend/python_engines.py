"""Asks the engines that cudnn-frontend implements in Python, which `cudnn.pygraph` often prefers to cuDNN's own."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from graphjson._backends.cudnn.frontend.pygraph import to_pygraph
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._builder.graph import Graph
from graphjson._diagnostics import GraphError

#: No real GPU has this number, so the frontend's record of one is never touched.
_ABSENT_DEVICE = 2**20


@contextlib.contextmanager
def posing_as(target: Target) -> Iterator[None]:
    """Has the frontend's Python layer take its facts about the GPU from a device profile, and not from the driver."""
    from cudnn._device import device_info
    from cudnn.frost.device import build_device

    profile = json.loads(target.provenance)
    shared = profile["maxSharedMemoryPerBlockOptin"]
    vars(device_info(_ABSENT_DEVICE)).update(
        compute_capability=divmod(target.sm_version, 10),
        sm_count=target.multiprocessors,
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared + profile["reservedSharedMemoryPerBlock"],
        oversized_shared_memory_per_block=0,
        l2_cache_bytes=profile["l2CacheSize"],
        total_memory=profile["totalGlobalMem"],
        device_name=target.name,
    )
    with build_device(_ABSENT_DEVICE):
        yield


def python_engine_for(graph: Graph, target: Target) -> str | None:
    """Names a Python engine that is on by default and claims the graph. Whether it compiles takes a GPU to tell."""
    try:
        pygraph = to_pygraph(graph, **target.graph_arguments)
    except GraphError:
        return None
    with posing_as(target):
        return next((engine.name for engine in pygraph._candidate_engines() if _claims(engine, pygraph)), None)


def _claims(engine: Any, pygraph: Any) -> bool:
    from cudnn.engines.base import check_engine_support, decline_types

    try:
        if validator := pygraph._python_native_validator():
            validator(pygraph)
        check_engine_support(engine, pygraph)
    except (*decline_types(), ValueError, RuntimeError):
        return False
    return True
