"""The table of PyTorch's graphs against a log of PyTorch 2.11 on a real GPU. This needs no PyTorch."""

import graphjson
from graphjson._importers.torch.graphs import AttentionForm, Operand, PackedBatch
from graphjson._ir.strides import row_major
from tests.support import FIXTURES, cli


def test_the_table_gives_the_logged_graphs(tmp_path):
    cli("extract", FIXTURES / "logs/pytorch-2.11.log", "-o", tmp_path, "--offset-type", "int32")
    paths = sorted(tmp_path.glob("*.json"))
    for graph in map(graphjson.load, paths):
        (node,), data_type = graph.nodes, graph.context.io_data_type
        given = {port: Operand(data_type, tensor.dim, tensor.stride) for port, tensor in node.inputs.items()}
        packing = None
        if node["Q"].ragged_offset:
            packing, dim = PackedBatch(*node["Q"].dim[::2], node["K"].dim[2]), (99, *node["Q"].dim[1::2])
            given = dict.fromkeys("QKV", Operand(data_type, dim, row_major(dim)))
        form = AttentionForm(
            (2, 11),
            *map(given.get, ("Q", "K", "V", "Bias", "dO")),
            dropout=node.op.dropout_probability or 0,
            window=(None, node.op.effective_attributes()["right_bound"]),
            has_stats="Stats" in node,
            packing=packing,
        )
        assert form.graph().fingerprint() == graph.fingerprint()
    assert len(paths) == 7
