"""Convolutions, forward and backward."""

from functools import partial
from typing import Any

from tools.recorder.case import Axes, Case, Recipe


def convolution(
    case: Case,
    kind: str = "fprop",
    x: Axes = (2, 8, 9, 9),
    w: Axes = (16, 8, 3, 3),
    pre: Axes = (1, 1),
    post: Axes = (),
    stride: Axes = (),
    dilation: Axes = (),
    io: str = "HALF",
    channels_last: bool = True,
    flip: bool = False,
    then: str = "",
) -> None:
    graph = case.start(io)
    ones = (1,) * len(pre)
    post, stride, dilation = post or pre, stride or ones, dilation or ones
    y = [x[0], w[0]]
    for extent, taps, before, after, step, gap in zip(x[2:], w[2:], pre, post, stride, dilation, strict=True):
        y.append((extent + before + after - gap * (taps - 1) - 1) // step + 1)
    order = (0, *range(2, len(x)), 1) if channels_last else None
    options: dict[str, Any] = {"pre_padding": pre, "post_padding": post, "stride": stride, "dilation": dilation}
    if flip:
        options["convolution_mode"] = case.cudnn._pybind_module.convolution_mode.CONVOLUTION

    if kind == "dgrad":
        dx = graph.conv_dgrad(case.tensor("dy", y, order), case.tensor("w", w, order), **options)
        case.output(dx, "dx", dim=x, order=order)
    elif kind == "wgrad":
        dw = graph.conv_wgrad(case.tensor("x", x, order), case.tensor("dy", y, order), **options)
        case.output(dw, "dw", dim=w, order=order)
    else:
        result = graph.conv_fprop(case.tensor("x", x, order), case.tensor("w", w, order), **options)
        if then == "bias_relu":
            result = graph.relu(graph.bias(result, case.tensor("bias", [1, w[0], 1, 1], order)))
        case.output(result, "y")
        if then == "genstats":
            for tensor, name in zip(graph.genstats(result), ("sum", "sq_sum"), strict=True):
                case.output(tensor, name, "FLOAT")


CASES: dict[str, Recipe] = {
    "conv_fprop": convolution,
    "conv_fprop_nchw_float": partial(convolution, io="FLOAT", channels_last=False),
    "conv_fprop_strided_dilated": partial(convolution, stride=(2, 1), dilation=(1, 2), pre=(1, 2)),
    "conv_fprop_asymmetric_padding": partial(convolution, pre=(0, 1), post=(2, 0)),
    "conv_fprop_grouped": partial(convolution, x=(2, 16, 7, 7), w=(16, 8, 3, 3)),
    "conv_fprop_flipped": partial(convolution, flip=True),
    "conv_fprop_3d": partial(convolution, x=(1, 8, 4, 5, 6), w=(8, 8, 3, 3, 3), pre=(1, 1, 1)),
    "conv_bias_relu": partial(convolution, then="bias_relu"),
    "conv_genstats": partial(convolution, x=(2, 32, 8, 8), w=(32, 32, 3, 3), then="genstats"),
    "conv_dgrad": partial(convolution, kind="dgrad", stride=(2, 2)),
    "conv_wgrad": partial(convolution, kind="wgrad", stride=(2, 2)),
}
