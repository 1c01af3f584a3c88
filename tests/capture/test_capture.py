import json

import numpy as np
import pytest

import graphjson
from graphjson._arrays.tensor_files import read_tensors
from tests.builder.support import differ
from tests.support import cli, path_of

pytestmark = pytest.mark.cudnn


def pygraph(name):
    from tests.backends.cudnn.support import h100

    return graphjson.to_pygraph(graphjson.load(path_of(name)), **h100().graph_arguments)


def attention(torch, names="qkvo"):
    """Returns a function that runs padded attention as a library would, and its variant pack."""
    import cudnn

    handle = cudnn.create_handle()
    g = cudnn.pygraph(io_data_type=cudnn.data_type.HALF, compute_data_type=cudnn.data_type.FLOAT, handle=handle)
    dim, stride = [2, 2, 16, 32], [1024, 32, 64, 1]
    q, k, v = (g.tensor(dim, stride, name=name) for name in names[:3])
    n_q, n_kv = (g.tensor([2, 1, 1, 1], data_type=cudnn.data_type.INT32, name=name) for name in ("n_q", "n_kv"))
    o, _ = g.sdpa(q, k, v, generate_stats=False, use_padding_mask=True, seq_len_q=n_q, seq_len_kv=n_kv)
    o.set_output(True).set_dim(dim).set_stride(stride).set_name(names[3])
    g.build([cudnn.heur_mode.A])
    torch.manual_seed(0)
    pack = {tensor: torch.randn(2, 16, 2, 32).half().cuda() for tensor in (q, k, v, o)}
    pack |= {tensor: torch.tensor([16, 9], dtype=torch.int32).cuda() for tensor in (n_q, n_kv)}
    workspace = torch.empty(g.get_workspace_size() + 1, dtype=torch.uint8).cuda()

    def call():
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        g.execute(pack, workspace, handle=handle)

    return call, pack


def test_each_distinct_graph_is_saved_once_and_the_class_is_restored(tmp_path):
    pygraph("sdpa")
    import cudnn

    before = dict(vars(cudnn.pygraph))
    with pytest.raises(KeyError), graphjson.capture(tmp_path / "new") as paths:
        for name in ("sdpa", "conv_fprop", "sdpa"):
            pygraph(name).build_operation_graph()
        raise KeyError
    pygraph("matmul_half").validate()
    assert sorted(paths) == sorted((tmp_path / "new").iterdir()) and dict(vars(cudnn.pygraph)) == before
    for path, name in zip(paths, ("sdpa", "conv_fprop"), strict=True):
        assert differ(graphjson.load(path), graphjson.load(path_of(name))) == []


def test_a_graph_that_the_frontend_refuses_is_saved_and_nothing_is_replaced(tmp_path):
    from tests.backends.cudnn.support import h100

    options = h100().graph_arguments
    import cudnn

    with graphjson.capture(tmp_path) as outer, graphjson.capture(tmp_path) as inner:
        g = cudnn.pygraph(io_data_type=cudnn.data_type.HALF, compute_data_type=cudnn.data_type.FLOAT, **options)
        g.sdpa(*(g.tensor([1, 1, 8, 12]) for _ in "qkv"), generate_stats=False)[0].set_output(True)
        with pytest.raises(Exception, match="multiple of 8"):
            g.build()
    assert len({*outer, *inner}) == 2 and "multiple of 8" in str(graphjson.validate(inner[0]))


def test_an_unknown_mode_is_refused(tmp_path):
    with pytest.raises(ValueError, match="nonfinite"), graphjson.capture(tmp_path, tensors="all"):
        pass


def test_a_variant_pack_is_a_plans_inputs_and_its_outputs_stay():
    graph, live = graphjson.load(path_of("matmul_half")), pygraph("matmul_half")
    inputs, (result,) = graphjson.random_inputs(graph), graph.outputs
    pack = {live.find_tensor(graph[name].uid): array for name, array in inputs.items()}
    pack |= {live.find_tensor(result.uid): (held := np.zeros(result.dim, np.float16)), None: None}
    plan = graphjson.compile(graph, backend="reference")
    np.testing.assert_array_equal(plan(pack)[result.name], wanted := plan(inputs)[result.name])
    assert not held.any()
    plan(pack, pack)
    np.testing.assert_array_equal(held, wanted)


@pytest.mark.gpu
def test_the_last_call_is_saved_under_the_documents_names(tmp_path, torch):
    plain, unobserved = attention(torch)
    with graphjson.capture(tmp_path, tensors="last") as paths:
        attention(torch)[0]()
        call, pack = attention(torch, "abcd")
        for each in (pack, unobserved):
            next(iter(each.values()))[0] *= 2
        call()
    plain()
    (path,) = paths
    dump, (q, _, _, o, *_) = read_tensors(path.with_suffix(".safetensors")), pack.values()
    np.testing.assert_array_equal(dump["q"], q.transpose(1, 2).cpu().numpy())
    assert torch.equal(o[0], [*unobserved.values()][3][0])
    assert cli("compare", path, path.with_suffix(".safetensors")).status == 0


@pytest.mark.gpu
def test_the_first_call_with_nan_is_saved(tmp_path, torch):
    call, pack = attention(torch)
    q = next(iter(pack.values()))
    with graphjson.capture(tmp_path, tensors="nonfinite") as paths:
        q[1, 12] = torch.nan  # past the length
        call()
        assert [path.suffix for path in tmp_path.iterdir()] == [".json"]
        for token in (3, 4):
            q[0, token, 1] = torch.nan
            call()
    dump = read_tensors(paths[0].with_suffix(".safetensors"))
    assert np.argwhere(np.isnan(dump["o"][0, ..., 0])).tolist() == [[1, 3]]


@pytest.mark.gpu
def test_a_cuda_graph_is_left_alone(tmp_path, torch):
    call, pack = attention(torch)
    call()
    o = [*pack.values()][3]
    wanted, recorded = o[0].clone(), torch.cuda.CUDAGraph()
    unseen = pytest.warns(RuntimeWarning, match="values of no call")
    with unseen, graphjson.capture(tmp_path, tensors="last"), torch.cuda.graph(recorded):
        call()
    o.zero_()
    recorded.replay()
    assert torch.equal(o[0], wanted) and [path.suffix for path in tmp_path.iterdir()] == [".json"]


@pytest.mark.gpu
def test_the_document_names_the_plan_that_ran(tmp_path, torch):
    with graphjson.capture(tmp_path) as paths:
        call, pack = attention(torch)
        assert "graphjson_log" not in json.loads(paths[0].read_text())
        call()
    graph, record = next(iter(pack)).owner(), json.loads(paths[0].read_text())["graphjson_log"]
    assert (record["outcome"], record["engine"]) == ("ran", graph.get_plan_name_at_index(graph._plan_index))
