"""Holds what `support` asks in a worker process besides the verdict itself. Each call takes a resolved document."""

from graphjson._api import loads
from graphjson._backends.cudnn.frontend.installation import installation
from graphjson._backends.cudnn.frontend.libraries import cudnn_folders, load_cudnn
from graphjson._backends.errors import UnfitForGpu
from graphjson._debug.ask import Answer, cached_target
from graphjson._verify.known_bugs import Version


def identify_cudnn() -> tuple[Version, int]:
    """Returns its version, and that of its CUDA."""
    return load_cudnn()[1:]


def describe_libraries() -> tuple[dict[str, object], list[str]]:
    return installation(), cudnn_folders()


def check_target(target: str) -> None:
    cached_target(target)


def nearby(document: str, target: str, culprit: int) -> str | None:
    from graphjson._debug.support.nearby import smallest_change

    return smallest_change(document, culprit, cached_target(target))


def python_engine(document: str, target: str) -> str | None:
    from graphjson._backends.cudnn.frontend.python_engines import python_engine_for

    return python_engine_for(loads(document), cached_target(target))


def as_run(document: str, target: str, engine: str | None) -> Answer:
    """Compiles the graph as `graphjson run` would, unless that is with `engine`, which builds it as it is written."""
    from graphjson._arrays.errors import RunError
    from graphjson._backends.cudnn.compiler.allowlist import why_not_allowlisted
    from graphjson._backends.cudnn.compiler.engine_choice import ban_on
    from graphjson._backends.cudnn.compiler.identity import identify
    from graphjson._backends.cudnn.compiler.pipeline import compile_program, obstacles
    from graphjson._backends.cudnn.compiler.program import CudnnStep

    graph, stack = loads(document), cached_target(target).stack
    if engine and not (
        any(obstacles(graph)) or why_not_allowlisted(graph, stack) or ban_on(engine, graph.nodes, stack)
    ):
        return Answer("builds")
    try:
        program = compile_program(identify(graph), cached_target(target))
    except RunError as error:
        return Answer("refused", reason=error.findings[0].message)
    except UnfitForGpu as error:
        return Answer("refused", reason=str(error))
    engines = (step.plan.engine if isinstance(step, CudnnStep) else "generated kernels" for step in program.steps)
    return Answer("split", ", ".join(dict.fromkeys(engines)), program.workspace_size)
