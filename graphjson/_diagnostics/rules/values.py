"""Rules on the arrays that a graph is run on."""

from graphjson._diagnostics import Rule

TENSOR_FILE = Rule(
    "GJ601",
    "tensor-file",
    "error",
    "A tensor file is damaged, is in another format, or holds something that is not an array of numbers.",
    "Write it with `safetensors`, or with `numpy.savez` under a name that ends in .npz.",
)
UNKNOWN_KEY = Rule(
    "GJ602",
    "unknown-key",
    "error",
    "An array's key names no tensor that the caller supplies.",
    "Use an input's name or its decimal uid.",
)
AMBIGUOUS_KEY = Rule(
    "GJ603",
    "ambiguous-key",
    "error",
    "One key names several tensors, or several keys name one.",
    "Give each tensor once, and by its uid where names repeat.",
)
ARRAY_SHAPE = Rule(
    "GJ604",
    "array-shape",
    "error",
    "A dense tensor is an array of shape `dim` in logical order, whatever its strides. A ragged one is its packed "
    "buffer, flat or [tokens, heads, width]. Axes of extent 1 may be left out.",
    "Transpose or reshape the array.",
)
ARRAY_VALUES = Rule(
    "GJ605",
    "array-values",
    "error",
    "The tensor cannot hold the array: a value is outside its type, or elements that share an address differ. "
    "Rounding a float to a narrower floating type is allowed.",
    "Give values that the tensor can hold, or change its `data_type`.",
)
MISSING_INPUT = Rule(
    "GJ606",
    "missing-input",
    "error",
    "An input has no value, and none can be made up for it.",
    "Give it with the other inputs.",
)
NO_OUTPUT = Rule(
    "GJ607",
    "no-output",
    "error",
    "The arrays to compare hold none of the graph's outputs.",
    "Save each output under its name or its decimal uid.",
)
ARRAY_TYPE = Rule(
    "GJ608",
    "array-type",
    "note",
    "An array's type is not its tensor's. graphjson converts it, but cuDNN takes a buffer's bytes as the type that "
    "the graph declares, and so would misread this one.",
    "If your program gives cuDNN this buffer, convert it, or set the tensor's `data_type`.",
)
OFFSETS_ORDER = Rule(
    "GJ610",
    "offsets-order",
    "error",
    "Ragged offsets and running totals of lengths are never negative and never decrease.",
    "Give the start of each sequence in order, then the end of the last.",
)
OFFSETS_WRAPPED = Rule(
    "GJ611",
    "offsets-wrapped",
    "error",
    "The sequences reach past 2^31 - 1, where INT32 offsets wrap.",
    "Use INT64 offsets, or count tokens and set `ragged_offset_multiplier`.",
)
OFFSETS_IN_TOKENS = Rule(
    "GJ612",
    "offsets-in-tokens",
    "error",
    "Ragged offsets count elements, and these look like counts of tokens.",
    "Multiply the offsets by the token stride, or set `ragged_offset_multiplier` to it.",
)
OFFSETS_TOO_CLOSE = Rule(
    "GJ613",
    "offsets-too-close",
    "error",
    "A sequence is longer than the space between its offset and the next. Gaps are legal; overlaps are not.",
    "Make each step, times the multiplier, at least the length times the token stride.",
)
OFFSETS_PAST_BUFFER = Rule(
    "GJ614",
    "offsets-past-buffer",
    "error",
    "Ragged offsets lead past the end of the tensor's buffer.",
    "Give the whole packed buffer, or correct the offsets or the multiplier.",
)
OFFSETS_UNALIGNED = Rule(
    "GJ615",
    "offsets-unaligned",
    "warning",
    "A sequence does not start on a multiple of 16 bytes. cuDNN's attention has been reported to fail on such rows, "
    "or to give wrong results.",
    "Start each sequence on a multiple of 16 bytes.",
)
LENGTH_RANGE = Rule(
    "GJ616",
    "length-range",
    "error",
    "A sequence length, or a matmul's M, N or K override, is negative or above the extent that the graph declares.",
    "Correct the value, or declare a larger `dim`.",
)
TOKEN_TOTAL = Rule(
    "GJ617",
    "token-total",
    "error",
    "The lengths add up to more than `max_total_seq_len_q` or `max_total_seq_len_kv`, from which cuDNN sizes its "
    "workspace. In backward attention the total must reach the last token, so gaps between sequences count too.",
    "Raise the declared total.",
)
NO_KEYS = Rule(
    "GJ618",
    "no-keys",
    "warning",
    "Before 9.25, cuDNN has been reported to give NaN rows for a sequence that has queries and no keys.",
    "Drop the sequence, or use cuDNN 9.25 or later.",
)
PAGE_RANGE = Rule(
    "GJ619",
    "page-range",
    "error",
    "A page table entry that a sequence uses is outside the pool. Entries past the sequence's length are not read.",
    "Number the pages from 0 to the pool's `dim[0]` minus 1.",
)
GROUP_OFFSETS = Rule(
    "GJ620",
    "group-offsets",
    "error",
    "`FirstTokenOffset` and `Group_offset` count rows: they never decrease, and lie from 0 to the number of rows.",
    "Give the first row of each group, in order.",
)
ROUTING = Rule(
    "GJ621",
    "routing",
    "error",
    "`TokenIndex` or `TokenKs` leads outside its tensor, or scatters two rows to one place.",
    "Correct the indices.",
)
OFFSETS_OF_ANOTHER = Rule(
    "GJ622",
    "offsets-of-another-tensor",
    "warning",
    "Every step of the ragged offsets is a sequence's length times another tensor's token stride. Gaps are legal, but "
    "these look like offsets that were scaled for that tensor, as when K has fewer heads than Q.",
    "Multiply the running totals of the lengths by this tensor's own token stride.",
)
NOT_FINITE = Rule(
    "GJ623",
    "not-finite",
    "warning",
    "An input holds NaN or infinity in elements that the graph reads. -inf in attention's Bias, sink or Stats is a "
    "mask, and is not reported.",
    "Look for the cause in what produced this input.",
)
PADDING_NOT_FINITE = Rule(
    "GJ624",
    "padding-not-finite",
    "warning",
    "An input holds NaN or infinity past a sequence's length, between ragged sequences, or in unused pages. That has "
    "no effect on the reference, but some kernels multiply such rows by 0, and so spread NaN.",
    "Fill the padding with zeros.",
)
MASK_AS_BIAS = Rule(
    "GJ625",
    "mask-as-bias",
    "warning",
    "Attention's Bias, or what is added to scores before a softmax, is boolean or holds only 0 and 1, and so masks "
    "nothing. Or it holds only 0 and a large positive number, as a mask with the wrong sign does. graphjson never runs "
    "on a boolean array there, since frameworks differ on what true means.",
    "Give 0 where a key is seen and -inf where it is masked, as `torch.where(mask, 0.0, -torch.inf)` does.",
)
IMPLAUSIBLE = Rule(
    "GJ626",
    "implausible-value",
    "warning",
    "cuDNN takes the value, but it makes no sense on its port. Examples are an FP8 scale of 0, a Descale_S that does "
    "not undo Scale_S, a negative variance, and the ends of groups given for their starts.",
    "Check what your program passes for this tensor.",
)
NO_REFERENCE = Rule(
    "GJ630",
    "no-reference",
    "error",
    "The graph is valid, but the document does not say enough for its result to be worked out.",
    "Remove or replace what the message names.",
)
TOO_LARGE = Rule(
    "GJ631",
    "too-large",
    "error",
    "Running the graph would take more memory than this machine has, or its offsets are nested more than 64 deep.",
    "Reduce the batch or the lengths.",
)
