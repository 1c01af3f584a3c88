"""Lists the lines outside `_ops` that test an op's class. Run it as `python -m tests.ir.class_tests [PACKAGE]`."""

import ast
import sys
from pathlib import Path


def class_tests(package):
    """Returns each line with `isinstance`, `issubclass` or a `case` on an op class, or with `type(op) in` or `is`."""
    kinds = {"Op"}
    sources = {path: list(ast.walk(ast.parse(path.read_text("utf-8")))) for path in sorted(package.rglob("*.py"))}
    classes = [
        (node.name, _names(*node.bases))
        for nodes in sources.values()
        for node in nodes
        if isinstance(node, ast.ClassDef)
    ]
    while derived := {name for name, bases in classes if bases & kinds} - kinds:
        kinds |= derived
    outside = ((path, nodes) for path, nodes in sources.items() if "_ops" not in path.relative_to(package).parts)
    return sorted({(path, node.lineno) for path, nodes in outside for node in nodes if _tests(node, kinds)})


def _names(*trees):
    return {getattr(node, "id", None) or getattr(node, "attr", None) for tree in trees for node in ast.walk(tree)}


def _tests(node, kinds):
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("isinstance", "issubclass"):
        subject = ast.unparse(node.args[0])
        return bool(_names(node.args[1]) & kinds) or subject in ("op", "kind") or subject.endswith(".op")
    if isinstance(node, ast.Compare) and isinstance(node.left, ast.Call):
        subject = ast.unparse(node.left)
        return subject.startswith("type(") and subject.endswith(("(op)", ".op)"))
    return isinstance(node, ast.MatchClass) and bool(_names(node.cls) & kinds)


if __name__ == "__main__":
    for path, line in class_tests(Path(sys.argv[1] if sys.argv[1:] else "graphjson")):
        print(f"{path}:{line}: {path.read_text('utf-8').splitlines()[line - 1].strip()}")
