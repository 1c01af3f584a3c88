"""Translates what XLA gives to cuDNN into graphs. As with cuDNN's own log, whatever is not understood stops that."""

from graphjson._diagnostics.rules import legacy
from graphjson._importers.opgraph import Translation
from graphjson._importers.opgraph.fields import Untranslatable
from graphjson._importers.xla import attention, convolution
from graphjson._importers.xla.hlo import PLAIN_CONVOLUTION, Instruction
from graphjson._ir import Context, Graph, Node

_BEFORE_COMPILING = (
    "This is the convolution as the program states it, taken to be channels-last. When XLA compiles it, it may pad it, "
    "fuse it, or choose another layout."
)


def translate(instruction: Instruction) -> Translation:
    is_plain = instruction.target == PLAIN_CONVOLUTION
    try:
        nodes = _nodes(instruction)
    except Untranslatable as error:
        problem = str(error)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        problem = "its shapes, window and configuration are cut short or do not fit each other"
    else:
        io_type = next(iter(nodes[0].inputs.values())).data_type
        return Translation(Graph(nodes, Context(io_type, "FLOAT", "FLOAT")), notes=[_BEFORE_COMPILING] * is_plain)
    name = instruction.target if is_plain else f"__cudnn${instruction.target}"
    result = "".join(f" of {shape.element_type}{list(shape.dim)}" for shape in instruction.results[:1])
    return Translation.refused(legacy.CALL_UNDETERMINED, f"{name}{result}: {problem}")


def _nodes(instruction: Instruction) -> list[Node]:
    if instruction.target == PLAIN_CONVOLUTION:
        read = convolution.plain
    elif instruction.target in convolution.CALLS:
        read = convolution.custom_call
    elif attention.CALLS.fullmatch(instruction.target):
        read = attention.attention
    else:
        raise Untranslatable("graphjson does not translate this kind of call")
    if not instruction.operands:
        raise Untranslatable("the text does not give the shapes of its operands")
    return read(instruction)
