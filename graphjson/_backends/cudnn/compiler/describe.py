"""Says which nodes went to cuDNN and which to generated kernels, and why."""

from graphjson._backends.cudnn.compiler.identity import Identity
from graphjson._backends.cudnn.compiler.program import CudnnStep, Program
from graphjson._diagnostics import counted
from graphjson._ir import title

_MOST_NAMED = 12


def describe(program: Program, identity: Identity) -> list[str]:
    """Returns a line on the whole, and one for each step."""
    lines = [f"{counted(len(program.steps), 'step')}, {program.workspace_size:,} bytes of workspace"]
    if program.why_split:
        lines[0] += f"; not one plan as written, because {program.why_split}"
    numbers = {node: number for number, node in enumerate(identity.graph.nodes)}
    for number, step in enumerate(program.steps, 1):
        nodes = [identity.nodes[position] for position in step.nodes[:_MOST_NAMED]]
        names = [f"node {numbers[node]} {title(node)}" for node in nodes]
        if len(step.nodes) > _MOST_NAMED:
            names.append(f"and {len(step.nodes) - _MOST_NAMED} more")
        runs_on = f"cuDNN engine {step.plan.engine}" if isinstance(step, CudnnStep) else "generated kernel"
        lines.append(f"  {number}. {runs_on}: {', '.join(names)} ({step.why})")
    if program.why_split:
        from graphjson._backends.cudnn.compiler.decompose import decompose, working_copy

        lines += [f"  {change}" for change in decompose(working_copy(identity.graph))]
    lines += [f"  graphjson {change}" for change in program.changes]
    return lines + [f"  known bug: {bug}" for bug in program.known_bugs()]
