"""Rules on what format 1.0, plan blobs, logs and live pygraphs lose."""

from graphjson._diagnostics import Rule

OFFSET_TYPE_UNKNOWN = Rule(
    "GJ801",
    "offset-type-unknown",
    "error",
    "Format 1.0 has no entry for a tensor that only holds ragged offsets. Its shape follows from the batch, but "
    "nothing says whether it is INT32 or INT64.",
    "Pass `--offset-type int32` or `int64` to `graphjson upgrade` or `extract`, or `offset_type` to `load`.",
)
MERGED_TENSORS = Rule(
    "GJ802",
    "merged-tensors",
    "error",
    "Format 1.0 keys tensors by name, so those of one name became one entry, and all but the last are gone.",
    "Give the tensors or their nodes distinct names where the graph is built, or use cudnn-frontend 1.27 or later.",
)
MAY_HAVE_MERGED = Rule(
    "GJ803",
    "may-have-merged",
    "warning",
    "One name with no uid feeds several ports. In format 1.0, two tensors of one name look just like one that is "
    "used twice; graphjson reads one.",
    "If they were two, upgrade the document and give one of the ports a tensor of its own.",
)
SHARING_UNRECORDED = Rule(
    "GJ804",
    "sharing-unrecorded",
    "note",
    "Format 1.0 does not always say which tensors are one. graphjson takes those of one name for one, and gives "
    "ragged offsets that have neither name nor uid to one tensor each.",
    "If the graph was otherwise, upgrade the document and correct the uids.",
)
MAY_BE_RAGGED = Rule(
    "GJ805",
    "may-be-ragged",
    "warning",
    "Before cudnn-frontend 1.20, a ragged tensor was written just like a dense one. Padded attention on tensors "
    "whose tokens are outermost may have been either; graphjson reads them as dense.",
    "If the sequences were packed, upgrade the document and give the tensors their ragged offsets.",
)
PORT_LOST = Rule(
    "GJ806",
    "port-lost",
    "error",
    "cudnn-frontend 1.15 to 1.23 wrote some attention ports under the name of Q, O or dQ, and what is left does not "
    "say which tensor belongs on which.",
    "Put the tensors on their ports (Block_mask, SINK_TOKEN, Max, Sum_exp or DSINK_TOKEN) in the document.",
)
UNREADABLE_PLAN = Rule(
    "GJ807",
    "unreadable-plan",
    "error",
    "A plan blob is damaged, or is of a kind that holds no graph.",
    "Save `repr(graph)` or the frontend's log instead.",
)
BINDS_MORE = Rule(
    "GJ808",
    "binds-more",
    "warning",
    "A graph uses something that its document does not hold, usually an attention score callback (`score_mod`). "
    "Without it, the graph computes something else.",
    "Use only pointwise operations in the callback, and save the graph with `graphjson.from_pygraph`.",
)
PLAN_IS_NOT_TEXT = Rule(
    "GJ809",
    "plan-is-not-text",
    "error",
    "Laying a plan blob out as JSON would destroy the compiled plan in it.",
    "`graphjson upgrade BLOB -o FILE` writes its graph to another file.",
)
DUMP_NOT_PLACED = Rule(
    "GJ810",
    "dump-not-placed",
    "warning",
    "A log holds the lengths or offsets of a call, but not enough to say which tensors of which graph they are. "
    "No input file is written for that call.",
    "Extract from the whole log of one process, starting before the graph is built.",
)
NO_COUNTERPART = Rule(
    "GJ811",
    "no-counterpart",
    "error",
    "Graph JSON and `cudnn.pygraph` can each say things that the other cannot. graphjson does not convert a graph "
    "that would lose one of them.",
    "Leave that feature out. `graphjson.compile` runs many graphs that no single pygraph can hold.",
)
UNTRANSLATABLE = Rule(
    "GJ812",
    "untranslatable",
    "error",
    "A graph in cuDNN's own log has an operation, a key or a value that graphjson cannot express in graph JSON. "
    "Without it, the graph would compute something else, so it is not written.",
    "If the program builds it with cudnn-frontend's graph API, add that log: set CUDNN_FRONTEND_LOG_INFO=1 and "
    "CUDNN_FRONTEND_LOG_FILE.",
)
ATTENTION_UNDETERMINED = Rule(
    "GJ813",
    "attention-undetermined",
    "error",
    "cuDNN's own log holds attention without the values of its bounds and slopes, and often as dozens of operations. "
    "Where that does not determine one SDPA node, the graph is listed and not written.",
    "The frontend's log is needed too. Set CUDNN_FRONTEND_LOG_INFO=1 and CUDNN_FRONTEND_LOG_FILE, and give `extract` "
    "both logs.",
)
CALLBACK_LOST = Rule(
    "GJ814",
    "callback-lost",
    "error",
    "A log shows that attention applies operations to its scores that the frontend's document lacks: those "
    "of a `score_mod` callback. The logs do not tell enough to restore it, and the document would run as plain "
    "attention, so it is not written.",
    "Give `extract` both logs of a run that builds one such graph, or save the graph with `graphjson capture`.",
)
CALL_UNDETERMINED = Rule(
    "GJ815",
    "call-undetermined",
    "error",
    "XLA's HLO has a convolution or a call of cuDNN, but the text lacks part of it, or graphjson cannot express it. "
    "It is listed and not written.",
    "Run the program with XLA_FLAGS=--xla_dump_to=dump CUDNN_LOGLEVEL_DBG=3 CUDNN_LOGDEST_DBG=backend.log, and give "
    "`extract` the folder and the log.",
)
PASSES_DISAGREE = Rule(
    "GJ816",
    "passes-disagree",
    "warning",
    "Backward attention reads O or Stats in another layout than any forward graph over the same Q, K and V writes it. "
    "Each graph is valid alone, so cuDNN reports nothing, and the gradients are wrong.",
    "Give the tensor the same strides and offsets in both graphs, unless the program rearranges it in between.",
)
