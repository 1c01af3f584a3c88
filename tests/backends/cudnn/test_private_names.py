"""Only frontend/private.py uses what cudnn-frontend does not export, so that a new release is checked in one place."""

import ast
import re
import sys

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "graphjson"
(HOME,) = PACKAGE.rglob("frontend/private.py")
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields"}
PRIVATE = re.compile(r"_[a-z]\w*")


def attributes(source):
    """Yields the attributes that are used on anything but `self` and the standard library's modules."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(str(name)), *_]
            ):
                if getattr(owner, "id", None) not in {"self", "cls", *sys.stdlib_module_names}:
                    yield name


def unexported(source):
    """Returns the modules and the classes of the frontend's that are private without an underscore."""
    found = {"backend_graph"}.intersection(attributes(source))
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(aliases):
                found |= {alias.name for alias in aliases if alias.name.startswith("cudnn.")}
            case ast.ImportFrom(str(module)) if module.partition(".")[0] == "cudnn":
                found.add(module)
            case ast.Attribute(ast.Name("cudnn"), "frost" | "engines" as name):
                found.add(f"cudnn.{name}")
    return found


@pytest.fixture(scope="module")
def private_names_in():
    """Gives a function of a module's source. An attribute that the package defines is its own, unless both have it."""
    texts = "".join(path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py") if path != HOME)
    defined = re.findall(r"(?:self\.|def |^    )(_[a-z]\w*)", texts, re.MULTILINE)
    own = {*defined, *OF_NAMED_TUPLES} - set(attributes(HOME.read_text(encoding="utf-8")))
    return lambda source: unexported(source) | set(filter(PRIVATE.fullmatch, attributes(source))) - own


def test_no_other_module_uses_a_private_name_of_the_frontend(private_names_in):
    sources = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py") if path != HOME}
    # Only a module that imports the frontend or our cuDNN backend can come by one of the frontend's objects.
    near = {path: text for path, text in sources.items() if re.search(r"(from|import) [\w.]*\bcudnn\b", text)}
    assert HOME.with_name("engines.py") in near
    assert {str(path): names for path, text in near.items() if (names := private_names_in(text))} == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("step.plan.lowered._execute(addresses)", "_execute"),
        ("self.pygraph._new_in_a_later_release", "_new_in_a_later_release"),
        ('getattr(pygraph, "_is_validated", True)', "_is_validated"),
        ("frontend().backend_graph()", "backend_graph"),
        ("from cudnn.frost.device import build_device", "cudnn.frost.device"),
        ("from cudnn import _device", "cudnn"),
        ("import cudnn.engines", "cudnn.engines"),
        ("cudnn.engines.base", "cudnn.engines"),
    ],
)
def test_each_way_to_a_private_name_is_seen(private_names_in, source, name):
    assert private_names_in(source) == {name}
