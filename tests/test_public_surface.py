"""What programs may rely on. A line of public_surface.txt may gain options, and is never removed."""

import argparse
import importlib
import inspect
from pathlib import Path

import graphjson
from graphjson._cli.main import COMMANDS
from graphjson._diagnostics.rules import catalogue

RECORDED = Path(__file__).with_name("public_surface.txt")


def described(name, value):
    if not inspect.isfunction(value):
        return name
    signature = inspect.signature(value)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return f"{name}{inspect.Signature([parameter for parameter in bare if parameter.name != 'self'])}"


def surface():
    for name in graphjson.__all__:
        value = getattr(graphjson, name)
        yield described(name, value)
        if inspect.isclass(value):
            for member in sorted(set(dir(value)) - set(dir(Exception)) - set(dir(float))):
                if not member.startswith("_"):
                    yield described(f"{name}.{member}", getattr(value, member))
    yield described("Graph", graphjson.Graph.__init__)
    yield described("Plan.__call__", graphjson.Plan.__call__)
    for instance in (graphjson.Graph(), graphjson.GraphError([])):
        yield from (f"{type(instance).__name__}.{name}" for name in vars(instance) if not name.startswith("_"))
    for name in graphjson.ops.__all__:
        kind = getattr(graphjson.ops, name)
        yield " ".join([f"ops.{name}", *(getattr(kind, "__dataclass_fields__", None) or kind.model_fields)])
    yield described("ops.Op.with_attributes", graphjson.ops.Op.with_attributes)
    for command in COMMANDS:
        parser = argparse.ArgumentParser(command, add_help=False)
        importlib.import_module(f"graphjson._cli.commands.{command}").add_arguments(parser)
        _, _, *usage = parser.format_usage().split()
        yield " ".join(["graphjson", command, *usage])
    for rule in catalogue().values():
        yield f"{rule.code} {rule.name}"


def test_the_public_surface_is_the_recorded_one():
    assert list(surface()) == RECORDED.read_text().splitlines()


def test_nothing_else_is_public():
    package = Path(graphjson.__file__).parent
    assert sorted(path.name for path in package.iterdir() if not path.name.startswith("_")) == ["ops.py", "py.typed"]
    assert dir(graphjson) == sorted(graphjson.__all__)
