"""A single node that cuDNN refuses is never said to fail to fuse, and no knob is blamed."""

import pytest

import graphjson
from graphjson._backends.cudnn.compiler.plan_query import Refused, plan_as_written
from graphjson._backends.cudnn.frontend.engines import list_engines
from graphjson._backends.cudnn.frontend.reasons import Refusal
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._verify import resolve

pytestmark = pytest.mark.cudnn


def refusal(graph):
    with pytest.raises(Refused) as caught:
        plan_as_written(resolve(graph), load_target("h100"))
    message = caught.value.findings[0].message
    assert " fuses" not in message and "knob" not in message.lower()
    return message


def norm(scale, layout="NCHW", data_type="FLOAT"):
    g = graphjson.Graph(io_data_type=data_type)
    g.output(g.rmsnorm(g.tensor([2, 16, 8, 32], layout=layout), scale=g.tensor(scale), epsilon=1e-5)[0])
    return g


@pytest.mark.parametrize(
    ("scale", "layout", "words"),
    [([1, 1, 8, 1], "NCHW", "axis 2"), ([1, 16, 1, 32], "NCHW", "axes 1 and 3"), ([1, 1, 1, 32], "NHWC", "axis 3")],
)
def test_a_norm_over_outer_axes(scale, layout, words):
    message = refusal(norm(scale, layout))
    assert f"normalizes {words} of X" in message and "innermost in memory" in message


def test_another_refusal_of_a_norm_is_not_put_down_to_its_axes():
    assert "innermost" not in refusal(norm([1, 1, 1, 32], data_type="DOUBLE"))


def test_backward_attention_with_wide_heads():
    g = graphjson.Graph(io_data_type="HALF")
    q, k, v, o, do = (g.tensor([1, 2, 128, 512]) for _ in range(5))
    for gradient in g.sdpa_backward(q, k, v, o, do, g.tensor([1, 2, 128, 1], data_type="FLOAT"))[:3]:
        g.output(gradient)
    with pytest.raises(Refusal) as caught:  # the table of known limits is not asked here
        list_engines(resolve(g), load_target("b200"))
    assert "knob" not in str(caught.value).lower()
