"""For each operation that graphjson knows in cuDNN's own log, the port that each of its keys stands for."""

from graphjson._importers.opgraph import attention_ops

_X_AND_Y = {"X": "X", "Y": "Y"}
_NORM = {"X": "X", "Scale": "SCALE", "Mean": "MEAN", "InvVariance": "INV_VARIANCE", "epsilonDesc": "EPSILON"}
_EXPERTS = {"token": "Token", "firstTokenOffset": "FirstTokenOffset"}

PORTS: dict[str, dict[str, str]] = {
    "CONVOLUTION_FORWARD": {"X": "X", "W": "W", "Y": "Y"},
    "CONVOLUTION_BACKWARD_DATA": {"dY": "DY", "W": "W", "dX": "DX"},
    "CONVOLUTION_BACKWARD_FILTER": {"dY": "DY", "X": "X", "dW": "DW"},
    "POINTWISE": {"X": "IN_0", "B": "IN_1", "T": "IN_2", "Y": "OUT_0"},
    "MATMUL": {
        "matA": "A", "matB": "B", "matC": "C",
        "mOverride": "M_override", "nOverride": "N_override", "kOverride": "K_override",
    },
    "REDUCTION": _X_AND_Y | {"groupOffset": "Group_offset"},
    "NORM_FORWARD": _NORM | {
        "Y": "Y", "Bias": "BIAS", "expavgfactorDesc": "MOMENTUM",
        "InRunningMean": "PREV_RUNNING_MEAN", "InRunningVar": "PREV_RUNNING_VAR",
        "OutRunningMean": "NEXT_RUNNING_MEAN", "OutRunningVar": "NEXT_RUNNING_VAR",
    },
    "NORM_BACKWARD": _NORM | {"DY": "DY", "DX": "DX", "DScale": "DSCALE", "DBias": "DBIAS"},
    "GEN_STATS": {"X": "X", "Sum": "SUM", "SqSum": "SQ_SUM"},
    "RESHAPE": _X_AND_Y,
    "TRANSPOSE": _X_AND_Y,
    "SLICE": _X_AND_Y,
    "CONCAT": {"outputDesc": "Y"},
    "ROPE_FWD": {"X": "INPUT", "freqs": "FREQS", "Y": "OUTPUT"},
    "ROPE_BWD": {"DY": "DY", "freqs": "FREQS", "DX": "DX"},
    "BLOCK_SCALE_QUANTIZE": _X_AND_Y | {"scale": "scale"},
    "BLOCK_SCALE_DEQUANTIZE": _X_AND_Y | {"scale": "scale"},
    "MOE_GROUPED_MATMUL": _EXPERTS | {
        "weight": "Weight", "tokenIndex": "TokenIndex", "tokenKs": "TokenKs", "output": "Output",
    },
    "MOE_GROUPED_MATMUL_BWD": _EXPERTS | {"dOutput": "DOutput", "dWeight": "DWeight"},
    "RNG": {"seedTensor": "Seed", "offset": "Offset", "Y": "Y"},
    "SOFTMAX": _X_AND_Y | {"statsDesc": "Stats", "maxDesc": "Max", "sumExpDesc": "Sum_exp", "sinkDesc": "SINK_TOKEN"},
    "DIAGONAL_BAND_MASK": _X_AND_Y | {
        "B": attention_ops.FILL,
        "leftBoundDesc": attention_ops.LEFT_BOUND, "shiftRightBoundDesc": attention_ops.RIGHT_BOUND,
        "seqLenQDesc": "SEQ_LEN_Q", "seqLenKVDesc": "SEQ_LEN_KV",
        "cuSeqLenQDesc": "CU_SEQ_LEN_Q", "cuSeqLenKVDesc": "CU_SEQ_LEN_KV",
    },
    "PAGED_CACHE_LOAD": {"container": "X", "sequence": "SEQ_LEN_KV", "pageTable": attention_ops.PAGE_TABLE, "Y": "Y"},
    "SDPA_FWD": {
        "Q": "Q", "K": "K", "V": "V", "O": "O", "stats": "Stats", "scale": "Attn_scale", "blockMask": "Block_mask",
        "seqLenQ": "SEQ_LEN_Q", "seqLenKV": "SEQ_LEN_KV", "cuSeqLenQ": "CU_SEQ_LEN_Q", "cuSeqLenKV": "CU_SEQ_LEN_KV",
        "pageTableK": "Page_table_K", "pageTableV": "Page_table_V",
        "dropoutSeed": "Seed", "dropoutOffset": "Offset", "dropoutRngDump": "RNG_DUMP",
        "descaleQ": "Descale_Q", "descaleK": "Descale_K", "descaleV": "Descale_V", "descaleS": "Descale_S",
        "scaleS": "Scale_S", "scaleO": "Scale_O", "amaxS": "Amax_S", "amaxO": "Amax_O",
    },
}  # fmt: skip
