import pickle
import subprocess
import sys

from pydantic import TypeAdapter

import graphjson
from graphjson._ops import KINDS
from graphjson._serde.models import schema_of
from tests.support import CURRENT, FIXTURES, ROOT


def constraints(schema):
    """Drops what does not affect validation. A function is made anew for each schema, so only its name counts."""
    if isinstance(schema, dict):
        return {key: constraints(value) for key, value in schema.items() if key != "metadata"}
    if isinstance(schema, list):
        return [constraints(member) for member in schema]
    return getattr(schema, "__qualname__", schema)


def test_every_attribute_is_read_as_pydantic_would_read_its_annotation():
    for annotation in {field.rebuild_annotation() for kind in KINDS.values() for field in kind.model_fields.values()}:
        assert constraints(schema_of(annotation)) == constraints(TypeAdapter(annotation).core_schema)


def test_no_op_has_a_validator_that_reading_would_skip():
    for kind in KINDS.values():
        decorators = kind.__pydantic_decorators__
        assert not (decorators.field_validators or decorators.model_validators or kind.__private_attributes__)


def test_a_loaded_op_is_the_one_that_its_class_would_make():
    for op in {node.op for path in CURRENT for node in graphjson.load(path).nodes}:
        made = type(op)(**{name: getattr(op, name) for name in op.model_fields_set})

        assert op == made == pickle.loads(pickle.dumps(op))
        assert (hash(op), repr(op), op.__getstate__()) == (hash(made), repr(made), made.__getstate__())


def test_validating_imports_nothing_that_only_writing_or_running_needs():
    script = (
        "import gc, sys; from graphjson._cli.main import main; assert main() == 0 and gc.isenabled(); "
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, "validate", FIXTURES / "graphs/sdpa_ragged_shared_offset.json"]
    loaded = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split()

    assert "graphjson._verify" in loaded
    assert not {"graphjson._os.files", "graphjson._verify.blame", "graphjson._tensor", "numpy", "shutil"} & {*loaded}
