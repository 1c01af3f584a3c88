"""Passes ask an op what it can do. Those that translate for cuDNN, or from its logs, may still need its class."""

from tests.ir.class_tests import class_tests
from tests.support import ROOT

MOST_CLASS_TESTS = 52


def test_few_lines_test_the_class_of_an_op():
    found = class_tests(ROOT / "graphjson")
    assert len(found) <= MOST_CLASS_TESTS, "Ask the op instead; graphjson/_ir/op.py lists the questions."


def test_each_form_of_a_class_test_is_counted(tmp_path):
    forms = ["isinstance(x, Sum)", "issubclass(kind, KINDS)", "type(node.op) in TABLE", "isinstance(x, int)"]
    (tmp_path / "a.py").write_text("\n".join(["class Sum(Op): pass", *forms]))
    assert [line for _, line in class_tests(tmp_path)] == [2, 3, 4]
