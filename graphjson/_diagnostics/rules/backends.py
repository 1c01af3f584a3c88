"""Rules on what cuDNN and the GPU do with a valid graph."""

from graphjson._diagnostics import Rule

CUDNN_REFUSES = Rule(
    "GJ701",
    "cudnn-refuses",
    "error",
    "The graph is valid, but cuDNN builds no plan for it as it is written, on this GPU and with this version.",
    "Change what the message names, or split the graph.",
)
CUDNN_CRASHES = Rule(
    "GJ702",
    "cudnn-crashes",
    "error",
    "Asked to compile the graph as it is written, cuDNN takes its process down, or runs past the limit on time or "
    "memory.",
    "Try another version of cuDNN, and report the document to NVIDIA.",
)
CUDNN_NOT_ASKED = Rule(
    "GJ703",
    "cudnn-not-asked",
    "warning",
    "cudnn-frontend's Python API cannot express a node of the graph, or the only engine left is cuBLASLt's, which "
    "needs a real GPU to answer. So cuDNN's verdict is unknown.",
    "Build the graph from C++ to learn cuDNN's verdict.",
)
NOT_ON_GPU = Rule(
    "GJ704",
    "not-on-gpu",
    "error",
    "A node can neither go to cuDNN nor become a generated kernel. Nothing falls back to the CPU by itself.",
    "Change what the message names, or run the graph with `--backend reference`.",
)
KNOWN_BUG = Rule(
    "GJ705",
    "known-cudnn-fault",
    "warning",
    "This version of cuDNN is known, or has been reported, to return wrong numbers for this pattern or to fail on it. "
    "`graphjson run` avoids the bugs that are sure to spoil a result; a program that calls cuDNN itself does not.",
    "Compare cuDNN with the reference on your GPU: `graphjson run --no-split --check`.",
)
PLAN_MISMATCH = Rule(
    "GJ706",
    "plan-mismatch",
    "error",
    "A plan file is damaged, or was compiled for another graph, GPU or version of the libraries.",
    "Make it again with `graphjson compile`.",
)
GPU_MEMORY = Rule(
    "GJ707",
    "gpu-memory",
    "error",
    "The graph's tensors and workspace need more memory than the GPU has free.",
    "Free memory on the GPU, or make the graph smaller.",
)
UNFIT_ARRAY = Rule(
    "GJ708",
    "unfit-array",
    "error",
    "GPU arrays and given outputs are used where they lie, so each must have its tensor's type, device, shape, "
    "strides and alignment, and be large enough.",
    "Convert the array, or describe it in the graph as it is.",
)
COMPILED_BUT_NOT_RUN = Rule(
    "GJ709",
    "compiled-but-not-run",
    "warning",
    "cuDNN compiles the graph, but `graphjson run` refuses it: a tensor's type or reordering has no array form, or a "
    "node is not on the allowlist and no generated kernel can take its place.",
    "`graphjson run --no-split --check` shows what cuDNN makes of it.",
)
LAUNCH_FAILED = Rule(
    "GJ710",
    "launch-failed",
    "error",
    "The driver or cuDNN reported a failure while the graph was loaded onto the GPU or ran there.",
    "Check the installation with `graphjson doctor`, and whether the graph runs with `--backend reference`.",
)
OTHER_CUDNN = Rule(
    "GJ711",
    "other-cudnn",
    "note",
    "The cuDNN that answered `--target` is not the one that the document, or `--cudnn`, names. Versions differ in what "
    "they build and in their bugs.",
    "Name the version with `--cudnn`, or compare several with `graphjson support`.",
)
