"""Rules on one tensor's entry."""

from graphjson._diagnostics import Rule

RANK = Rule(
    "GJ201",
    "rank",
    "error",
    "`dim` and `stride` differ in length, or the rank is above cuDNN's limit of 8.",
    "Give one stride for each of at most 8 extents.",
)
EXTENT = Rule(
    "GJ202",
    "extent",
    "error",
    "An extent is zero or negative. A document holds concrete sizes, also where dynamic shapes are enabled.",
    "Write the real size, or the largest one.",
)
NEGATIVE_STRIDE = Rule(
    "GJ203",
    "negative-stride",
    "error",
    "cuDNN addresses forward from the start of a buffer, so a negative stride reads or writes before it.",
    "Make the buffer contiguous on this axis.",
)
SIZE_OVERFLOW = Rule(
    "GJ204",
    "size-overflow",
    "error",
    "The tensor's element count or byte size does not fit a signed 64-bit integer.",
    "Correct `dim` or `stride`; strides count elements, not bytes.",
)
OUTPUT_OVERLAP = Rule(
    "GJ205",
    "output-overlap",
    "error",
    "Two elements of an output share an address, so the result depends on which is written last.",
    "Make each stride at least the extent times the stride of the next inner axis.",
)
INPUT_OVERLAP = Rule(
    "GJ206",
    "input-overlap",
    "warning",
    "Two elements of an input share an address, and not through a plain broadcast (a stride of 0). That is seldom "
    "meant: a batch stride of one token is what a packed batch looks like when its ragged offsets were forgotten.",
    "Correct the strides.",
)
SCALAR_ENCODING = Rule(
    "GJ207",
    "scalar-encoding",
    "error",
    "An embedded scalar cannot be read as its tensor's type: it is a float in an integer tensor, or is narrower "
    "than the type.",
    "Make `data_type` the type that the scalar is stored in.",
)
SCALAR_CONVERSION = Rule(
    "GJ208",
    "scalar-conversion",
    "warning",
    "An embedded scalar is stored in another type than its tensor has. cudnn-frontend accepts that, but nothing "
    "says that it converts the value.",
    "Make `data_type` the type that the scalar is stored in.",
)
MISSING_TYPE = Rule(
    "GJ209",
    "missing-type",
    "error",
    "A type is null and the context has no default for it.",
    "Set the type here, or its default in `context`.",
)
MISSING_SHAPE = Rule(
    "GJ210",
    "missing-shape",
    "error",
    "`dim` or `stride` is empty where nothing can infer it: on an input, or on an output whose shape the inputs do "
    "not determine.",
    "Declare it.",
)
CONFLICTING_ROLES = Rule(
    "GJ211",
    "conflicting-roles",
    "error",
    "A tensor's flags contradict each other or its use. A host scalar is one element, is not virtual and is not an "
    "output; an embedded value needs `is_pass_by_value`.",
    "Correct the flag.",
)
ALIGNMENT = Rule(
    "GJ212",
    "alignment",
    "error",
    "`alignment` is the pointer alignment that the caller promises, in bytes, and so is a power of two.",
    "Use a power of two, or remove the key for the default of 16.",
)
OVERLAP_UNDECIDED = Rule(
    "GJ213",
    "overlap-undecided",
    "warning",
    "The axes of the tensor interleave so intricately that a bounded search could not tell whether two elements "
    "share an address.",
    "Check the strides; in ordinary layouts each axis steps over the whole of the inner ones.",
)
INFERRED_LAYOUT = Rule(
    "GJ214",
    "inferred-layout",
    "note",
    "An output has no strides, and cudnn-frontend gives it a fixed layout, such as channels-last for a convolution, "
    "whatever the inputs have. A program that reads it in the inputs' layout sees scrambled values.",
    "Declare the output's strides.",
)
