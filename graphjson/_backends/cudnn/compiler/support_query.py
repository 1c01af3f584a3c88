"""The splitter's questions to cuDNN. Parts that are alike, as the layers of a model are, are built once."""

from graphjson._backends.cudnn.compiler.allowlist import distrust
from graphjson._backends.cudnn.compiler.subgraphs import Part
from graphjson._backends.cudnn.frontend.engines import Built, Refusal, ask, build
from graphjson._backends.cudnn.frontend.lowering import Inexpressible
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._serde.writer import serialize


class Oracle:
    """Each method gives the reason against a part as a string."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.questions = 0
        self._plans: dict[str, Built | str] = {}

    def objection(self, part: Part) -> str | None:
        """Quick, since nothing is compiled; a part that passes may still fail to build."""
        answer = distrust(part.graph) or self._answer(part, must_build=False)
        return answer if isinstance(answer, str) else None

    def plan(self, part: Part) -> Built | str:
        if doubt := distrust(part.graph):
            return doubt
        key = repr(serialize(part.graph))
        if key not in self._plans:
            self._plans[key] = self._answer(part, must_build=True) or ""
        return self._plans[key]

    def _answer(self, part: Part, must_build: bool) -> Built | str | None:
        self.questions += 1
        try:
            lowered = ask(part.graph, self.target)
            return _with_every_operand(build(lowered), part) if must_build else None
        except Refusal as refusal:
            return f"cuDNN refuses it: {refusal}"
        except Inexpressible as error:
            return str(error)


def _with_every_operand(plan: Built, part: Part) -> Built | str:
    """The plan, unless it would never see one of the part's operands, and so would compute something else."""
    if dropped := part.sources.keys() - plan.variant_pack:
        ports = (port for node in part.graph.nodes for port, t in node.inputs.items() if t.uid in dropped)
        return f"cuDNN's plan never reads {next(ports, 'the offsets of a ragged operand')}"
    return plan
