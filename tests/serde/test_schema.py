import json
from random import Random

import pytest
from jsonschema import Draft202012Validator

import graphjson
from graphjson._serde.schema import FILE_NAME
from tests.mutation import mutate
from tests.support import CURRENT, ROOT, cli, document, fixture_id, fixtures

COMMITTED = (ROOT / "schemas" / FILE_NAME).read_text()
SCHEMA = Draft202012Validator(json.loads(COMMITTED))
#: What the models find. A schema cannot follow uids, so it leaves links to the validator.
MODEL_RULES = {"GJ104", "GJ105", "GJ106", "GJ107", "GJ108", "GJ109", "GJ110", "GJ111"}


def models_accept(doc):
    try:
        graphjson.loads(json.dumps(doc))
    except graphjson.GraphError as error:
        return not any(diagnostic.code in MODEL_RULES for diagnostic in error.diagnostics)
    return True


def test_the_committed_schema_is_current():
    assert cli("schema").out == COMMITTED, "run `make generate`"


def test_it_is_a_described_schema_of_draft_2020_12():
    Draft202012Validator.check_schema(SCHEMA.schema)
    assert SCHEMA.schema["$schema"] == "https://json-schema.org/draft/2020-12/schema"
    definitions = SCHEMA.schema["$defs"]
    for name in ["Tensor", "Context", *definitions["Node"]["properties"]["tag"]["enum"]]:
        assert definitions[name]["description"]
        assert all(key["description"] for key in definitions[name]["properties"].values())


@pytest.mark.parametrize("path", CURRENT, ids=fixture_id)
def test_it_accepts_a_recorded_document(path):
    SCHEMA.validate(json.loads(path.read_text()) | {"$schema": FILE_NAME})


def test_it_agrees_with_the_models_on_the_recorded_mistakes():
    not_json = {"truncated-file", "merge-conflict-markers"}
    docs = [json.loads(path.read_text()) for path in fixtures("mistakes") if path.stem not in not_json]
    verdicts = [SCHEMA.is_valid(doc) for doc in docs]
    assert verdicts == [models_accept(doc) for doc in docs]
    assert set(verdicts) == {True, False}


def test_it_agrees_with_the_models_on_random_slips():
    random = Random(2)
    for path in CURRENT * 3:
        doc = json.loads(path.read_text())
        mutate(doc, random)
        # The schema describes 2.0 as the known frontends write it, and so admits no novelty and no older format.
        version = doc.get("cudnn_frontend_version")
        if isinstance(doc.get("tensors"), list) and not (isinstance(version, int) and version > 13501):
            assert SCHEMA.is_valid(doc) == models_accept(doc), json.dumps(doc)


def test_one_bad_value_gives_one_error():
    doc = document("conv_bias_relu")
    doc["nodes"][2]["mode"] = "RELU"
    assert [error.json_path for error in SCHEMA.iter_errors(doc)] == ["$.nodes[2].mode"]
