"""Operations that cuDNN has only within attention. They exist during a translation, and never reach a document."""

from graphjson._ir import DataType, Op, Port, Ports
from graphjson._ir.scalars import Float32
from graphjson._ops.attention import SdpaFp8, ports
from graphjson._ops.common import X, Y

LENGTHS = (ports.SEQ_LEN_Q, ports.SEQ_LEN_KV, *ports.CUMULATIVE_LENGTHS)
FILL = Port("fill", "The value of masked scores.")
LEFT_BOUND = Port("left_bound", "The width of the window.")
RIGHT_BOUND = Port("right_bound", "The shift of the diagonal.")
PAGE_TABLE = Port("page_table", "The pages of each sequence.")
RAW_SCORES = Port("raw_scores", "The scaled scores, which the subgraph starts from.")
FINAL_SCORES = Port("final_scores", "The result of the subgraph.")
#: The softmax's own tensor, which shows the length of a paged sequence.
WEIGHTS = Port("weights", "The result of the softmax.")


class Softmax(Op):
    tag = "SOFTMAX"
    inputs = Ports(X, optional=(ports.SINK,))
    outputs = Ports(Y, optional=(ports.STATS, ports.MAX, ports.SUM_EXP))

    stats_use_log2: bool


class BandMask(Op):
    tag = "DIAGONAL_BAND_MASK"
    inputs = Ports(X, FILL, optional=(*LENGTHS, LEFT_BOUND, RIGHT_BOUND))
    outputs = Ports(Y)

    comparison: str


class PagedLoad(Op):
    tag = "PAGED_CACHE_LOAD"
    inputs = Ports(X, ports.SEQ_LEN_KV, PAGE_TABLE)
    outputs = Ports(Y)


class UnifiedAttention(Op):
    """cuDNN's SDPA_FWD. The nodes of its subgraph lead from RAW_SCORES to FINAL_SCORES."""

    tag = "SDPA_FWD"
    inputs = Ports(ports.Q, ports.K, ports.V, optional=(*list(SdpaFp8.inputs)[3:], FINAL_SCORES))
    outputs = Ports(ports.O, optional=(*SdpaFp8.outputs.optional, RAW_SCORES, WEIGHTS))

    compute_data_type: DataType
    dropout_probability: Float32 | None
    unfuse_fma: bool
    stats_use_log2: bool

    model_config = Op.model_config | {"arbitrary_types_allowed": True}
