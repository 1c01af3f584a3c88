"""Rules on ragged tensors and their offsets."""

from graphjson._diagnostics import Rule

OFFSETS_MISSING = Rule(
    "GJ401",
    "offsets-missing",
    "error",
    "A tensor's ragged offsets are not in the tensor table, so their type and shape are unknown.",
    "Add the offsets tensor to `tensors`, or correct `ragged_offset_uid`.",
)
OFFSETS_CYCLE = Rule(
    "GJ402",
    "offsets-cycle",
    "error",
    "Following ragged offsets from a tensor leads back to it.",
    "Point `ragged_offset_uid` at the tensor that holds the offsets.",
)
OFFSETS_TYPE = Rule(
    "GJ403",
    "offsets-type",
    "error",
    "Ragged offsets are INT32 or INT64. A null type means the context's, which is usually a floating one.",
    "Set the offsets' `data_type` to INT32 or INT64.",
)
OFFSETS_SHAPE = Rule(
    "GJ404",
    "offsets-shape",
    "error",
    "The offsets of a batch of b sequences are `[b+1,1,1,1]` or `[b+1]`: each start, then the end.",
    "Give the offsets one more entry than the batch.",
)
RAGGED_LAYOUT = Rule(
    "GJ405",
    "ragged-layout",
    "error",
    "A ragged tensor has rank 4, with the batch on axis 0 and the ragged axis on 2. A multiplier is positive and "
    "needs offsets.",
    "Correct the entry.",
)
MIXED_RAGGEDNESS = Rule(
    "GJ406",
    "mixed-raggedness",
    "error",
    "In an elementwise node, the tensors that span the batch or the ragged axis are all ragged over the same "
    "offsets, with the same multiplier and token stride, or none is.",
    "Make them ragged alike. An operand with extent 1 on axes 0 and 2 broadcasts and may stay dense.",
)
NO_RAGGED_MEANING = Rule(
    "GJ407",
    "no-ragged-meaning",
    "error",
    "Only attention, elementwise nodes, and a LOGICAL reshape to or from packed tokens give a ragged tensor a meaning.",
    "Work on the packed tokens, [tokens, heads, width]: Graph.as_packed gives them, and Graph.as_ragged goes back.",
)
OFFSETS_SHARED_WRONGLY = Rule(
    "GJ408",
    "offsets-shared-wrongly",
    "error",
    "Offsets count elements, so tensors whose tokens differ in size cannot share them unless their multipliers make "
    "up for it.",
    "Give each token size its own offsets, or count tokens and set each `ragged_offset_multiplier` to the token "
    "stride.",
)
OFFSETS_WRAP = Rule(
    "GJ409",
    "offsets-wrap",
    "error",
    "The declared total of tokens takes INT32 offsets past 2^31 - 1, where they wrap.",
    "Use INT64 offsets, or count tokens and set `ragged_offset_multiplier`.",
)
OFFSETS_MAY_WRAP = Rule(
    "GJ410",
    "offsets-may-wrap",
    "warning",
    "If every sequence were as long as declared, INT32 offsets would pass 2^31 - 1 and wrap. Servers declare a huge "
    "length on purpose, so this may never happen.",
    "Use INT64 offsets, set `max_total_seq_len_q` and `max_total_seq_len_kv`, or check real offsets with `--inputs`.",
)
OFFSETS_NAME = Rule(
    "GJ411",
    "offsets-name",
    "warning",
    "`ragged_offset_name` is not the name of the tensor that `ragged_offset_uid` refers to. The uid decides.",
    "Correct whichever of the two is wrong.",
)
OFFSETS_LOST = Rule(
    "GJ412",
    "offsets-lost",
    "error",
    "A batch stride of 2147483647 is what PyTorch writes for a nested tensor. Without its offsets the tensor would "
    "be taken for a dense one of many gigabytes.",
    "Give the tensor its ragged offsets; for an old document, `graphjson upgrade --offset-type` adds them.",
)
MIXED_TOKENS = Rule(
    "GJ413",
    "mixed-tokens",
    "warning",
    "A node combines the rows of packed tokens, as a sum over all of them does. Rows past the last offset belong to no "
    "sequence and may hold anything, so the result is right only for a batch that fills every row.",
    "Always fill the capacity, or limit the node to the rows in use: a matmul takes `K_override`, and a reduction "
    "takes `Group_offset`.",
)
