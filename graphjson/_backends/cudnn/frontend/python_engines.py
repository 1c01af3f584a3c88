"""Asks the engines that cudnn-frontend implements in Python, which `cudnn.pygraph` often prefers to cuDNN's own."""

import contextlib
import json

from graphjson._backends.cudnn.frontend import private
from graphjson._backends.cudnn.frontend.pygraph import to_pygraph
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._builder.graph import Graph
from graphjson._diagnostics import GraphError


def posing_as(target: Target) -> contextlib.AbstractContextManager[None]:
    """Has the frontend's Python layer take its facts about the GPU from a device profile, and not from the driver."""
    profile = json.loads(target.provenance)
    shared = profile["maxSharedMemoryPerBlockOptin"]
    return private.imagined_device(
        compute_capability=divmod(target.sm_version, 10),
        sm_count=target.multiprocessors,
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared + profile["reservedSharedMemoryPerBlock"],
        oversized_shared_memory_per_block=profile.get("oversizedSharedMemoryPerBlock", 0),
        l2_cache_bytes=profile["l2CacheSize"],
        total_memory=profile["totalGlobalMem"],
        device_name=target.name,
    )


def python_engine_for(graph: Graph, target: Target) -> str | None:
    """Names a Python engine that is on by default and claims the graph. Whether it compiles takes a GPU to tell."""
    # A frontend that was fetched has none of the packages that those engines need.
    with contextlib.suppress(GraphError, ImportError):
        pygraph = to_pygraph(graph, **target.graph_arguments)
        with posing_as(target):
            return private.claiming_python_engine(pygraph)
    return None
