"""The reference backend, which runs a graph on the NumPy interpreter."""

from dataclasses import dataclass

from graphjson._arrays.binding import bind
from graphjson._arrays.errors import refuse
from graphjson._arrays.rounding import Arrays
from graphjson._backends.interface import CallerArrays, Options, Provider, Session, array_error, gpu_of, warn
from graphjson._inputs.index_checks import check_values
from graphjson._ir import Graph
from graphjson._reference import execute, refusals


@dataclass
class ReferenceProvider(Provider):
    #: Why cuDNN cannot run here, if that is the reason for using the reference.
    missing_gpu: str | None = None

    def require_support(self, graph: Graph) -> None:
        refuse(refusals(graph))

    def start(self, graph: Graph, options: Options) -> Session:
        self.require_support(graph)
        return _ReferenceSession(graph, self.missing_gpu, options)


@dataclass
class _ReferenceSession(Session):
    backend = "reference"
    graph: Graph
    missing_gpu: str | None
    options: Options

    def __str__(self) -> str:
        return "the NumPy reference"

    def report(self) -> list[str]:
        return [f"backend: reference ({self.missing_gpu or 'as asked'})"]

    def run(self, inputs: Arrays, poison: bool = False) -> Arrays:
        return execute(self.graph, inputs, watch=self.options.watch)

    def call(self, inputs: CallerArrays, outputs: CallerArrays, stream: object) -> tuple[Arrays, Arrays]:
        for tensor in (t for t, array in {**inputs, **outputs}.items() if gpu_of(array) is not None):
            if self.missing_gpu:
                help = "Fix that, or copy the array to the host to run on the reference."
                raise array_error(tensor, f"is on the GPU, but cuDNN cannot run here: {self.missing_gpu}", help)
            raise array_error(tensor, "is on the GPU, but the backend is the reference", "Copy it to the host.")
        arrays = bind(self.graph, inputs)
        findings = check_values(self.graph, arrays)
        refuse(findings)
        warn(findings)
        return self.run(arrays), arrays
