"""Verifying nodes one at a time, in dependency order, and filling in their tensors."""

from collections.abc import Iterable, Iterator

from graphjson._diagnostics import Finding, closest, did_you_mean, quote
from graphjson._graph import Context, Graph
from graphjson._ops import Opaque
from graphjson._ops.base import Computing, Inferred, Node, Op, fault, operand, require, shaped
from graphjson._rules import ragged, shapes, structure, tensors
from graphjson._tensor import Tensor, label
from graphjson._verify.attention import check_attention
from graphjson._verify.ragged import check_ragged
from graphjson._verify.tensors import check_declared, check_filled


class Verifier:
    """Each mistake gives one finding: a node is checked only against tensors that nothing has been found wrong with."""

    def __init__(self, context: Context, backend_version: str, doubtful: Iterable[Tensor] = ()) -> None:
        self._context = context
        self._backend_version = backend_version
        #: Whether each tensor seen so far is filled and can be trusted.
        self._sound: dict[Tensor, bool] = dict.fromkeys(doubtful, False)
        self._with_compute_type: dict[int, tuple[Op, Op]] = {}
        self._found: list[Finding] = []
        self.skipped_any = False

    def is_sound(self, tensor: Tensor) -> bool:
        return self._sound.get(tensor, False)

    def verify(self, node: Node) -> list[Finding]:
        """Check a node whose producers have been verified, and fill in its tensors and its compute type."""
        self._found = []
        if not self._verify(node):
            self.skipped_any = True
            inherits = any(tensor.ragged_offset for tensor in node.inputs.values())
            for tensor in node.outputs.values():
                if tensor.dim and tensor.stride and tensor.data_type and not inherits:
                    self._settle(tensor, is_output=True)
                else:
                    self._sound.setdefault(tensor, False)
        return self._found

    def verify_unused(self, graph: Graph) -> list[Finding]:
        self._found = []
        for tensor in graph._declared:
            if tensor.dim and tensor.stride:
                self._settle(tensor)
        return self._found

    def _passes(self, findings: Iterable[Finding | None]) -> bool:
        """Record the findings, and stop trusting the tensors that the errors are about."""
        passed = True
        for finding in filter(None, findings):
            self._found.append(finding)
            if finding.is_error:
                passed = False
                subject, path = finding.subject, finding.path
                if isinstance(subject, Tensor):
                    self._sound[subject] = False
                elif isinstance(subject, Node) and len(path) == 2 and path[0] in ("inputs", "outputs"):
                    self._sound[getattr(subject, str(path[0]))[path[1]]] = False
        return passed

    def _verify(self, node: Node) -> bool:
        if isinstance(node.op, Opaque):
            return False
        stages = (*node.op.traits, node.op)
        return (
            self._passes(_check_declared_ports(node))
            and all(self._passes(stage.check_ports(node)) for stage in stages)
            and self._settle_inputs(node)
            and self._passes(_check_ragged_ports(node))
            and all(self._passes(stage.check(node)) for stage in stages)
            and self._settle_outputs(node, {k: v for stage in stages for k, v in stage.infer(node).items()})
            and all(self._passes(stage.check_outputs(node)) for stage in stages)
            and self._fill_compute_type(node)
            and (not node.op.is_attention or self._passes(check_attention(node, self._context, self._backend_version)))
        )

    def _settle_inputs(self, node: Node) -> bool:
        fresh = {port: tensor for port, tensor in node.inputs.items() if tensor not in self._sound}
        rank = max((len(tensor.dim) for tensor in node.inputs.values() if tensor.scalar is None), default=1)
        for port, tensor in fresh.items():
            if tensor.scalar is not None and tensor.dim in ((), (1,)):
                tensor.dim = tensor.stride = (1,) * (rank or 1)
            elif not (tensor.dim and tensor.stride) and (default := node.op.input_default(node, port)):
                tensor.dim = tensor.dim or default.dim
                tensor.stride = tensor.stride or default.stride(tensor.dim)
        # Lists, so that every tensor is checked and not only those before the first faulty one.
        settled = [self._settle(tensor) for tensor in (*node.inputs.values(), *node.peer_stats)]
        declared = [self._sound.get(t, True) and self._passes([check_declared(t)]) for t in node.outputs.values()]
        return all(settled + declared)

    def _settle_outputs(self, node: Node, inferred: dict[str, Inferred]) -> bool:
        passed = True
        for port, tensor in node.outputs.items():
            shape = inferred[port]
            if tensor.dim and tensor.dim != shape.dim:
                message = f"{shaped(node, port)}, but the node gives {list(shape.dim)}"
                passed &= self._passes([fault(shapes.OUTPUT_SHAPE, node, port, message)])
                continue
            if shape.ragged_offset and not tensor.ragged_offset and (tensor.is_virtual or not tensor.stride):
                tensor.ragged_offset = shape.ragged_offset
                tensor.ragged_offset_multiplier = shape.ragged_offset_multiplier
                tensor.stride = ()
            tensor.dim = shape.dim
            tensor.stride = tensor.stride or shape.stride(shape.dim)
            tensor.data_type = tensor.data_type or shape.data_type
            passed &= self._settle(tensor, is_output=True)
        return passed

    def _settle(self, tensor: Tensor, *, is_output: bool = False) -> bool:
        """Give the tensor its type and check it, once, after the chain of its offsets."""
        chain: list[Tensor] = []
        link: Tensor | None = tensor
        while link is not None and link not in self._sound:
            chain.append(link)
            link = link.ragged_offset
        for link in reversed(chain):
            offsets = link.ragged_offset
            self._sound[link] = (
                self._passes([check_declared(link) or self._fill_type(link) or _check_has_shape(link)])
                and not (link._kept and link._kept.unknown.keys() & {"data_type", "reordering_type"})
                and (offsets is None or (self._sound[offsets] and self._passes([check_ragged(link, offsets)])))
                and self._passes(check_filled(link, is_output=is_output and link is tensor))
            )
        return self._sound[tensor]

    def _fill_type(self, tensor: Tensor) -> Finding | None:
        key = "intermediate_data_type" if tensor.is_virtual else "io_data_type"
        tensor.data_type = (
            tensor.data_type or getattr(self._context, key) or (tensor.scalar and tensor.scalar.data_type)
        )
        if tensor.data_type is None and not (tensor._kept and "data_type" in tensor._kept.unknown):
            message = f"{label(tensor)} has no data_type, and the context has no {key}"
            return tensors.MISSING_TYPE.at(tensor, ("data_type",), message)
        return None

    def _fill_compute_type(self, node: Node) -> bool:
        op, default = node.op, self._context.compute_data_type
        if vars(op).get("compute_data_type", "none to fill") is not None:
            return True
        if default is not None:
            if id(op) not in self._with_compute_type:
                self._with_compute_type[id(op)] = op, op.model_copy(update={"compute_data_type": default})
            node.op = self._with_compute_type[id(op)][1]
        elif isinstance(op, Computing) and op.needs_compute_type:
            message = "it has no compute_data_type, and the context has none"
            return self._passes([fault(tensors.MISSING_TYPE, node, "compute_data_type", message)])
        return True


def _check_has_shape(tensor: Tensor) -> Finding | None:
    if tensor.dim and tensor.stride:
        return None
    key = "stride" if tensor.dim else "dim"
    return tensors.MISSING_SHAPE.at(tensor, (key,), f"{label(tensor)} is an input, but its {key} is empty")


def _check_declared_ports(node: Node) -> Iterator[Finding]:
    for side, ports, declared in (("inputs", node.inputs, node.op.inputs), ("outputs", node.outputs, node.op.outputs)):
        if declared.numbered:
            if gap := next((str(n) for n in range(len(ports) or 1) if str(n) not in ports), None):
                yield fault(structure.MISSING_PORT, node, side, f"its {side} are numbered from 0, but {gap} is missing")
        elif unknown := [port for port in ports if port not in declared.names]:
            message = f"it has no port {quote(unknown[0])}{did_you_mean(closest(unknown[0], declared.names))}"
            yield fault(structure.UNKNOWN_PORT, node, unknown[0], message)
        else:
            yield from require(node, " ".join(declared.required), "its kind")


def _check_ragged_ports(node: Node) -> Iterator[Finding]:
    for port, tensor in (*node.inputs.items(), *node.outputs.items()):
        if tensor.ragged_offset is not None and port not in node.op.ragged_ports:
            message = f"{operand(node, port)} is ragged, which has no meaning on this port of {node.tag}"
            yield fault(ragged.NO_RAGGED_MEANING, node, port, message)
            return
