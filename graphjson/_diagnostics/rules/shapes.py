"""Rules on how a node's tensors and attributes fit together."""

from graphjson._diagnostics import Rule

OPERAND_SHAPES = Rule(
    "GJ301",
    "operand-shapes",
    "error",
    "The shapes of a node's operands do not fit each other.",
    "Correct `dim` on the operand that is wrong.",
)
OUTPUT_SHAPE = Rule(
    "GJ302",
    "output-shape",
    "error",
    "An output declares another shape than its node computes. cudnn-frontend trusts the declaration.",
    "Correct the output's `dim` or the node's inputs, or leave `dim` and `stride` empty to have them inferred.",
)
OPERAND_RANK = Rule(
    "GJ303",
    "operand-rank",
    "error",
    "An operand has a rank that the node kind does not take.",
    "Add or remove axes of extent 1.",
)
ATTRIBUTE_VALUE = Rule(
    "GJ304",
    "attribute-value",
    "error",
    "An attribute is unset where it is needed, is out of range, or does not fit the operands.",
    "Correct the attribute.",
)
OPERAND_TYPE = Rule(
    "GJ305",
    "operand-type",
    "error",
    "A port has a data type that the node kind does not take there.",
    "Correct the tensor's `data_type`.",
)
MIXED_RANKS = Rule(
    "GJ306",
    "mixed-ranks",
    "warning",
    "The operands of a pointwise node differ in rank. graphjson aligns their last axes, as cudnn-frontend's "
    "inference does, but cuDNN itself demands equal ranks.",
    "Add leading axes of extent 1 to the shorter operand.",
)
NOT_CHECKABLE = Rule(
    "GJ307",
    "not-checkable",
    "warning",
    "The format does not record something that the result depends on: which non-finite value a null double was, a "
    "custom reduction's callback, the denominators of a resampling's fractions, or whether a block-scale "
    "quantization transposes its outputs.",
    "Take it from the program that wrote the document.",
)
REDUCES_NOTHING = Rule(
    "GJ308",
    "reduces-nothing",
    "warning",
    "A reduction folds the axes on which its output has extent 1. An output with no `dim` takes the input's, so "
    "nothing is reduced.",
    "Declare the output's `dim`.",
)
VIEW_PAST_END = Rule(
    "GJ309",
    "view-past-end",
    "warning",
    "A VIEW_ONLY reshape reads its input's memory through the output's strides, and these reach past the end of the "
    "input.",
    "Correct the output's strides, or use the mode LOGICAL.",
)
FREQUENCIES_PER_SEQUENCE = Rule(
    "GJ310",
    "frequencies-per-sequence",
    "warning",
    "RoPE reads row s of FREQS for position s of every sequence. FREQS has exactly one row for each token of the "
    "whole batch, which suggests that each sequence was meant to have positions of its own.",
    "For positions of their own, put the sequences one after another on the token axis, with a batch of 1. "
    "`Graph.rope` does so when it is given `positions`.",
)
IMPLAUSIBLE_SCALE = Rule(
    "GJ311",
    "implausible-scale",
    "warning",
    "Attention multiplies its scores by the scale. A scale of 0 erases them, and the square root of the head size is "
    "what they are usually divided by.",
    "Give 1 / sqrt(head size).",
)
WIDENED_WEIGHTS = Rule(
    "GJ320",
    "widened-weights",
    "warning",
    "A matmul or a convolution multiplies 16-bit weights by a FLOAT intermediate. cuDNN takes operands of one type, so "
    "graphjson copies the weights to FLOAT at every call, and the product runs at FLOAT's speed.",
    "Give the graph the weights' type as its intermediate_data_type.",
)
