"""A GPU that has no memory pools, as some virtual ones do."""

import pytest

import graphjson
from graphjson._backends.cudnn.launch.device import open_device
from graphjson._backends.cudnn.launch.memory import Memory
from tests.backends.cudnn.test_streams import SHAPE, plan_with_workspace
from tests.simulated import gpu
from tests.simulated.gpu import GPU
from tests.support import cli, path_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_memory_pools")]


def test_the_command_runs_and_checks_a_graph():
    assert cli("run", path_of("conv_bias_relu"), "--backend", "cudnn", "--check").status == 0


def test_a_loop_neither_waits_nor_allocates_and_closing_frees_everything(torch):
    x = torch.ones(SHAPE).cuda()
    before, plan = len(GPU.allocations), plan_with_workspace()
    for step in range(10):
        if step == 2:
            GPU.calls.clear()
        result = plan({"x": x})["out"]
    assert [name for name in GPU.calls if "Synchronize" in name or name.startswith(("cuMemA", "cuMemF"))] == []
    assert torch.from_dlpack(result).eq(-127).all()
    del result
    plan.close()
    assert len(GPU.allocations) == before


def test_a_call_that_allocates_can_be_captured(torch):
    plan, x, recording = plan_with_workspace(), torch.ones(SHAPE, device="cuda"), torch.cuda.CUDAGraph()
    plan({"x": x})
    with torch.cuda.graph(recording):
        result = torch.from_dlpack(plan({"x": x})["out"])
    x.fill_(2)
    recording.replay()
    assert result.eq(-254).all()


def test_blocks_of_ever_new_sizes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(gpu, "TOTAL_BYTES", 8 * 4000)
    before = len(GPU.allocations)
    for size in range(1001, 1021):
        Memory(open_device(), size)
    assert len(GPU.allocations) == before + 4


def test_a_full_gpu_gets_the_freed_blocks_back_before_it_is_called_full(monkeypatch):
    device, allocate = open_device(), GPU.allocate
    freed = Memory(device, 1000).address
    monkeypatch.setattr(GPU, "allocate", lambda size: allocate(1 << 40 if freed in GPU.allocations else size))
    assert GPU.room(Memory(device, 2000).address) == 2000
    graph = graphjson.Graph()
    graph.output(-graph.tensor(SHAPE, "x"), "out").stride = (2**31, 16, 1)
    with pytest.raises(graphjson.GraphError, match=r"GJ707.*too full"):
        graphjson.run(graph, {"x": [[[0] * 16] * 4] * 2})
