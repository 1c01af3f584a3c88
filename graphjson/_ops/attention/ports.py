"""The ports of the attention kinds. A new port is declared here and added to the lists at the end."""

from graphjson._ir import Port, Role
from graphjson._ir.dtypes import FLOATS, FP8, INDEX_TYPES
from graphjson._ir.ports import Axis, broadcasting
from graphjson._ops.rng import OFFSET, SEED

#: One bit of Block_mask covers this many queries and keys.
MASK_TILE = 128

# The axes are named after the fields of `Sizes`. K and V may each have fewer heads than Q.
BATCH, HEADS, KV_HEADS = Axis("batch"), Axis("heads"), Axis("kv_heads")
QUERIES, KEYS = Axis("query_length"), Axis("key_length")
KEY_WIDTH, VALUE_WIDTH = Axis("key_width"), Axis("value_width")
_SCORES = (BATCH, HEADS, QUERIES, KEYS)
_REALS = FLOATS | FP8

Q = Port("Q", "The queries.", (BATCH, HEADS, QUERIES, KEY_WIDTH), ragged=True)
K = Port("K", "The keys, or their pages.", (BATCH, KV_HEADS, KEYS, KEY_WIDTH), ragged=True)
V = Port("V", "The values, or their pages.", (BATCH, KV_HEADS, KEYS, VALUE_WIDTH), ragged=True)
O = Port("O", "The result of attention.", (BATCH, HEADS, QUERIES, VALUE_WIDTH), types=_REALS, like=Q, ragged=True)
DO = O.but(name="dO", doc="The gradient of O.", types=())
DQ, DK, DV = (of.but(name=f"d{of}", doc=f"The gradient of {of}.", types=_REALS, like=of) for of in (Q, K, V))

STATS = Port(
    "Stats", "The log-sum-exp of each row of scores.", (BATCH, HEADS, QUERIES, 1),
    role=Role.STATISTIC, types={"FLOAT"}, like=Q, ragged=True,
)  # fmt: skip
MAX = STATS.but(name="Max", doc="Each row's largest score.", types=_REALS, on_request=True, parameter="score_max")
SUM_EXP = MAX.but(name="Sum_exp", doc="The denominator of each row's softmax.", parameter="score_sum_exp")

ATTN_SCALE = Port("Attn_scale", "Multiplies the scores.", role=Role.PARAMETER, scalar=True)
BIAS = Port("Bias", "Is added to the scaled scores.", broadcasting(*_SCORES), role=Role.PARAMETER)
DBIAS = BIAS.but(name="dBias", doc="The gradient of Bias.", types=_REALS, like=BIAS, on_request=True)
SINK = Port(
    "SINK_TOKEN", "A logit for each head that joins the softmax's denominator.", (1, HEADS, 1, 1),
    role=Role.STATISTIC, types={"FLOAT"},
)  # fmt: skip
DSINK = SINK.but(name="DSINK_TOKEN", doc="The gradient of SINK_TOKEN.", types=_REALS, on_request=True)
BLOCK_MASK = Port(
    "Block_mask", "One bit for each tile of 128 by 128 scores; 0 masks the tile.",
    (BATCH, HEADS, Axis(QUERIES.name, tile=MASK_TILE), Axis(KEYS.name, tile=MASK_TILE * 8)),
    role=Role.MASK, types={"UINT8"},
)  # fmt: skip

SEQ_LEN_Q = Port("SEQ_LEN_Q", "The queries in each sequence.", (BATCH, 1, 1, 1), role=Role.LENGTHS, types=INDEX_TYPES)
SEQ_LEN_KV = SEQ_LEN_Q.but(name="SEQ_LEN_KV", doc="The keys in each sequence.")
CU_SEQ_LEN_Q, CU_SEQ_LEN_KV = (
    of.but(name=f"CU_{of}", doc=f"The running totals of {of}, from 0.", axes=(BATCH + 1, 1, 1, 1), like=of)
    for of in (SEQ_LEN_Q, SEQ_LEN_KV)
)
PAGE_TABLE_K, PAGE_TABLE_V = (
    Port(
        f"Page_table_{of}", f"The pages of {of} that each sequence uses.", (BATCH, 1, None, 1),
        role=Role.PAGE_TABLE, types={"INT32"}, like=of, ragged=True,
    )
    for of in (K, V)
)  # fmt: skip

DROPOUT_MASK = Port("Dropout_mask", "1 keeps a probability and 0 drops it.", broadcasting(*_SCORES), role=Role.MASK)
DROPOUT_SCALE = Port("Dropout_scale", "Multiplies what Dropout_mask keeps.", role=Role.PARAMETER, scalar=True)
DROPOUT_SCALE_INV = DROPOUT_SCALE.but(name="Dropout_scale_inv", doc="The reciprocal of Dropout_scale.")
RNG_DUMP = Port("RNG_DUMP", "The mask that dropout drew.", _SCORES, role=Role.RANDOM, on_request=True)

Q_T, K_T, DO_T = (
    of.but(name=f"{of}_T", doc=f"{of}, quantized along the tokens.", role=Role.COPY, like=of) for of in (Q, K, DO)
)
DO_F16 = DO_T.but(name="dO_f16", doc="dO in 16 bits.", types=_REALS)


def descales(*names: str) -> tuple[Port, ...]:
    return tuple(_factor(f"Descale_{name}", f"Multiplies {name} when it is read.") for name in names)


def scales(*names: str) -> tuple[Port, ...]:
    return tuple(_factor(f"Scale_{name}", f"Multiplies {name} before it is rounded.") for name in names)


def _factor(name: str, doc: str) -> Port:
    return Port(name, doc, role=Role.SCALE, types=FLOATS, scalar=True)


def amaxes(*names: str) -> tuple[Port, ...]:
    return tuple(Port(f"Amax_{name}", f"The largest magnitude in {name}.", (1,) * 4, role=Role.SCALE) for name in names)


def block_scales(*ports: Port) -> tuple[Port, ...]:
    doc = "A scale for each 32 elements of {}."
    return tuple(
        Port(f"Descale_{of}", doc.format(of), role=Role.BLOCK_SCALE, types={"FP8_E8M0"}, like=of) for of in ports
    )


CAPTURES = tuple(BIAS.but(name=f"Capture_{n}", doc="Is read by the steps of a callback.") for n in range(32))
CUMULATIVE_LENGTHS = (CU_SEQ_LEN_Q, CU_SEQ_LEN_KV)
PAGE_TABLES = (PAGE_TABLE_K, PAGE_TABLE_V)

_SHARED_INPUTS = (ATTN_SCALE, BIAS, SEQ_LEN_Q, SEQ_LEN_KV, SEED, OFFSET, DROPOUT_MASK, DROPOUT_SCALE, SINK)
FORWARD_INPUTS = (*_SHARED_INPUTS, *CUMULATIVE_LENGTHS, *PAGE_TABLES, BLOCK_MASK)
FORWARD_OUTPUTS = (STATS, MAX, SUM_EXP, RNG_DUMP)
BACKWARD_INPUTS = (*_SHARED_INPUTS, DROPOUT_SCALE_INV)
