"""Rules on a document's text and structure."""

from graphjson._diagnostics import Rule

SYNTAX = Rule(
    "GJ101",
    "syntax",
    "error",
    "The file is not JSON: it is cut off, holds merge markers or a comment, or is not UTF-8, UTF-16 or UTF-32 text.",
    "Correct the text at this place.",
)
DUPLICATE_KEY = Rule(
    "GJ102",
    "duplicate-key",
    "error",
    "An object has the same key twice. JSON readers keep one of the values and say nothing.",
    "Delete one of the two.",
)
PAST_LIMIT = Rule(
    "GJ103",
    "past-limit",
    "error",
    "The document is larger or more deeply nested than graphjson reads.",
    "Check that this is a graph document; `graphjson extract` reads logs of any size.",
)
NOT_A_GRAPH = Rule(
    "GJ104",
    "not-a-graph",
    "error",
    "The JSON is not a graph document. The commonest look-alike is what `repr(cudnn.pygraph)` prints before the "
    "graph is lowered: its nodes have `type` and `params` and no `tag`.",
    "Give a document that cudnn-frontend wrote, with the keys `json_version`, `nodes` and `tensors`.",
)
WRONG_VERSION = Rule(
    "GJ105",
    "wrong-version",
    "error",
    "`json_version` is unknown, or does not fit the layout: `tensors` is an array in 2.0 and an object in 1.0.",
    "Set `json_version` to the version that the layout has.",
)
WRONG_VALUE = Rule(
    "GJ106",
    "wrong-value",
    "error",
    "A value has the wrong JSON type, range or encoding. Single-precision attributes are eight hex digits, not "
    "numbers.",
    "Write the value as `graphjson schema` describes it.",
)
UNKNOWN_KEY = Rule(
    "GJ107",
    "unknown-key",
    "error",
    "The format has no such key. cudnn-frontend ignores unknown keys, so a misspelt one silently loses its value.",
    "Correct the key or remove it.",
)
UNKNOWN_PORT = Rule(
    "GJ108",
    "unknown-port",
    "error",
    "The node kind has no such port. cudnn-frontend takes an unknown port for the node's first one.",
    "Correct the port's name.",
)
UNKNOWN_NAME = Rule(
    "GJ109",
    "unknown-name",
    "error",
    "The format has no such tag, data type or mode. cudnn-frontend reads an unknown name as the first of its table.",
    "Use one of the names that `graphjson schema` lists.",
)
MISSING_KEY = Rule(
    "GJ110",
    "missing-key",
    "error",
    "A key that every writer emits is absent.",
    "Add the key; an unset attribute is written as null.",
)
MISSING_PORT = Rule(
    "GJ111",
    "missing-port",
    "error",
    "A port that the node kind, its mode or another port calls for is absent. cudnn-frontend crashes on most of these.",
    "Connect the port.",
)
DUPLICATE_UID = Rule(
    "GJ112",
    "duplicate-uid",
    "error",
    "Two different tensors claim one uid, so a port or buffer could mean either.",
    "Give one of them another uid, or delete it.",
)
DANGLING_PORT = Rule(
    "GJ113",
    "dangling-port",
    "error",
    "A port names a uid that is not in the tensor table.",
    "Correct the uid, or add the tensor to `tensors`.",
)
NODE_CYCLE = Rule(
    "GJ114",
    "node-cycle",
    "error",
    "A node depends on its own result, directly or through other nodes.",
    "Connect the port to a tensor that is computed earlier.",
)
TWO_PRODUCERS = Rule(
    "GJ115",
    "two-producers",
    "error",
    "Two output ports write the same tensor, so its value depends on which runs last.",
    "Give each output a tensor of its own, or delete one of the nodes.",
)
VIRTUAL_NEVER_PRODUCED = Rule(
    "GJ116",
    "virtual-never-produced",
    "error",
    "A virtual tensor has no buffer, so a node must compute it.",
    "Set `is_virtual` to false if the caller supplies it, or add the node that computes it.",
)
NEWER_FEATURE = Rule(
    "GJ117",
    "newer-feature",
    "warning",
    "A cudnn-frontend newer than any that graphjson knows wrote a key, port, tag or name that graphjson does not "
    "know. It is kept on a round trip, is not checked, and blocks execution.",
    "Update graphjson, or check the spelling.",
)
UNUSED_TENSOR = Rule(
    "GJ118",
    "unused-tensor",
    "warning",
    "No port or ragged tensor refers to this tensor. cudnn-frontend leaves unused tensors out, so a reference was "
    "probably lost.",
    "Connect the tensor or remove it.",
)
UNEXPECTED_PORT = Rule(
    "GJ119",
    "unexpected-port",
    "error",
    "The node has a port that its mode or another port excludes.",
    "Remove the port, or change the attribute that excludes it.",
)
UNUSED_RESULT = Rule(
    "GJ120",
    "unused-result",
    "warning",
    "Every output of the node is virtual and nothing reads one, so the node has no effect.",
    "Set `is_virtual` to false on the result that you want, or remove the node.",
)
COLLIDING_PORTS = Rule(
    "GJ121",
    "colliding-ports",
    "warning",
    "cudnn-frontend writes REDUCTION's group offset as `X`, and the scores of a mixture of experts as `Token`, so "
    "one tensor of the pair loses its port. graphjson tells the two apart by type and shape. cudnn-frontend "
    "misreads both this form and the repaired one.",
    "`graphjson upgrade` writes the document with both ports.",
)
NODE_ORDER = Rule(
    "GJ122",
    "node-order",
    "warning",
    "A node comes before the one that computes its input. graphjson sorts the nodes, but cudnn-frontend infers "
    "shapes in the order of the list.",
    "Move the node after its producer.",
)
CANNOT_RUN_UNKNOWN = Rule(
    "GJ123",
    "cannot-run-unknown",
    "error",
    "The graph was to be run or compiled, and holds something from a newer cudnn-frontend (see GJ117). Leaving that "
    "out could give a wrong result.",
    "Update graphjson, or remove it from the document if you know that it changes nothing.",
)
TEAM_SCHEMA = Rule(
    "GJ901",
    "team-schema",
    "error",
    "The document breaks the JSON Schema given with `--schema`.",
    "Change the document, or the schema.",
)
