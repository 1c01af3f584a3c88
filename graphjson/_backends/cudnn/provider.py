"""The entry to the cuDNN backend."""

from typing import TYPE_CHECKING

from graphjson._backends.cudnn.frontend.libraries import missing_gpu
from graphjson._backends.errors import InstallationError
from graphjson._backends.interface import Options, Provider
from graphjson._ir import Graph

if TYPE_CHECKING:
    from graphjson._backends.cudnn.launch.session import CudnnSession


class CudnnProvider(Provider):
    """Creating one raises InstallationError unless there is a GPU to launch on."""

    def __init__(self) -> None:
        if missing := missing_gpu():
            raise InstallationError(f"cuDNN cannot run here: {missing}")

    def start(self, graph: Graph, options: Options) -> "CudnnSession":
        from graphjson._backends.cudnn.launch.session import start

        return start(graph, options)
