"""Rules on attention nodes."""

from graphjson._diagnostics import Rule

ATTENTION_SHAPES = Rule(
    "GJ501",
    "attention-shapes",
    "error",
    "Batch, heads, lengths or head sizes disagree across an attention node's tensors. cudnn-frontend does not "
    "compare them. Q is [b,hq,sq,d], K [b,hk,skv,d], V [b,hv,skv,dv] and O [b,hq,sq,dv], whatever their layout in "
    "memory.",
    "Correct `dim`; a layout such as BSHD goes in `stride`.",
)
ATTENTION_OPTIONS = Rule(
    "GJ502",
    "attention-options",
    "error",
    "The node's options contradict each other or leave its meaning open, as sequence lengths with no `padding_mask` "
    "do. What has a meaning, and is merely refused by cuDNN, is GJ518.",
    "Correct the option that the message names.",
)
ATTENTION_LAYOUT = Rule(
    "GJ503",
    "attention-layout",
    "warning",
    "cuDNN's attention refuses rows that are not contiguous (a last stride of 1), or that do not start on the tensor's "
    "alignment. graphjson copies such a tensor, and the reference reads it as it is.",
    "Make the last axis the innermost one and pad the rows.",
)
BUILT_DOCUMENT = Rule(
    "GJ504",
    "built-document",
    "note",
    "The document was taken after `build_operation_graph()`, which transposes K (in backward, V too) and writes the "
    "scale twice. graphjson checks and runs the graph that it came from; cudnn-frontend cannot read it back.",
    "`graphjson upgrade` writes the graph as it was before the build.",
)
TRANSPOSED_KEY = Rule(
    "GJ505",
    "transposed-key",
    "warning",
    "K or V has its last two axes swapped, and only its strides show it. A build does that, and graphjson swaps "
    "them back, but a wrongly transposed tensor looks the same.",
    "If the document was not taken after a build, declare the tensor as [b,h,s,d] with a last stride of 1.",
)
NEEDS_NEWER_CUDNN = Rule(
    "GJ506",
    "needs-newer-cudnn",
    "warning",
    "The node uses something that the cuDNN named by `--cudnn`, or else by `cudnn_backend_version`, lacks or refuses. "
    "Where neither names one, only what the newest cuDNN lacks is reported.",
    "Run it with the version named; `validate --target` asks the installed cuDNN.",
)
NEEDS_OTHER_GPU = Rule(
    "GJ507",
    "needs-other-gpu",
    "warning",
    "The node runs only on some of the GPUs that run attention, and the document does not say which one is meant.",
    "Check the condition against your GPU; `validate --target` asks cuDNN.",
)
BATCH_TOO_LARGE = Rule(
    "GJ508",
    "batch-too-large",
    "warning",
    "A batch or a number of heads above 65,535 passes all of cuDNN's checks, and has been reported to fail when "
    "the kernel is launched.",
    "Split the batch.",
)
STATS_LAYOUT = Rule(
    "GJ509",
    "stats-layout",
    "warning",
    "Before 9.26, some of cuDNN's backward kernels give wrong gradients unless dense `Stats` is packed as [b,h,s,1], "
    "and before 9.12 forward attention writes it so whatever its strides. From 9.26 to 9.29, the sink's gradient is "
    "wrong where `Q` is ragged and `Stats` is not.",
    "Give `Stats` the strides [h*s, s, 1, 1].",
)
IMPLEMENTATION = Rule(
    "GJ510",
    "implementation",
    "warning",
    "The implementation that the node names cannot do what the node asks. graphjson leaves the choice to cuDNN, but "
    "cudnn-frontend would refuse the document.",
    "Change `implementation`.",
)
ATTENTION_TYPES = Rule(
    "GJ511",
    "attention-types",
    "warning",
    "The tensors have types that the format allows and that cuDNN's attention is not known to take: Q, K and V of "
    "different types, or INT64 lengths.",
    "Use one type for Q, K and V, and INT32 for lengths.",
)
UNALIGNED_ROWS = Rule(
    "GJ512",
    "unaligned-rows",
    "warning",
    "Rows of Q, K, V, O or their gradients that do not start on a multiple of 16 bytes have been reported to give "
    "wrong results or crashes. cudnn-frontend lets them pass in FP8 backward, and where `alignment` is below 16.",
    "Pad the rows to a multiple of 16 bytes.",
)
PAGE_SIZES = Rule(
    "GJ513",
    "page-sizes",
    "warning",
    "cuDNN refuses to build paged attention unless a page holds a power of two of tokens, and a page table that is "
    "not ragged lists exactly the pages that the longest key sequence takes. The reference runs it.",
    "Use pages of a power of two, and set `max_seq_len_kv` to the table's length times the page size.",
)
SWAPPED_DROPOUT = Rule(
    "GJ514",
    "swapped-dropout",
    "warning",
    "`Dropout_mask` holds one number and `Dropout_scale` holds a mask. Forward attention multiplies by both, so "
    "the result is the same, and graphjson swaps them back. In backward attention the order matters, and this is an "
    "error.",
    "Pass the mask first and the scale second.",
)
LIMITED_ON_SOME_GPUS = Rule(
    "GJ515",
    "limited-on-some-gpus",
    "note",
    "On some GPUs, though not on SM90, the node needs a later cuDNN than the document names. The document does not "
    "say which GPU is meant; with `--target`, this becomes GJ506 or goes away.",
    "Check the condition against your GPU.",
)
OPEN_WINDOW = Rule(
    "GJ516",
    "open-window",
    "note",
    "A `left_bound` hides only earlier keys. It does not make the mask causal, so with no `right_bound` each query "
    "sees every later key.",
    "For a window that only looks back, set `right_bound` to 0.",
)
CAUSAL_DECODE = Rule(
    "GJ517",
    "causal-decode",
    "warning",
    "With TOP_LEFT alignment, query 0 lines up with key 0. A lone query that follows a cache of keys then attends "
    "only to the oldest of them.",
    "Set `diagonal_alignment` to BOTTOM_RIGHT, or leave the mask out.",
)
BEYOND_CUDNN = Rule(
    "GJ518",
    "beyond-cudnn",
    "warning",
    "The node has a meaning, and the reference runs it, but cuDNN's own engines refuse it on every GPU and version. "
    "`--strict` makes this fail, and with `--target` it becomes cuDNN's refusal.",
    "Change what the message names, or run the graph with `--backend reference`.",
)
SCORE_MOD_STEPS = Rule(
    "GJ520",
    "score-mod-steps",
    "error",
    "A `score_mod` callback is stored as pointwise steps. Each reads the callback's argument, a `Capture` port or an "
    "earlier step, and the last one gives a result of the scores' shape. There may be 256 steps and 32 captures.",
    "Use only pointwise operations on the scores, and compute anything else before the attention node.",
)
