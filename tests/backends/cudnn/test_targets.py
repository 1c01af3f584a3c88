"""Every shipped profile compiles, and Blackwell's kinds are lowered for Blackwell."""

import pytest

import graphjson
from graphjson._arrays.errors import RunError
from graphjson._backends.cudnn.codegen.nvrtc import compile_kernel
from graphjson._backends.cudnn.compiler.identity import identify
from graphjson._backends.cudnn.compiler.pipeline import compile_program
from graphjson._backends.cudnn.compiler.subgraphs import extract
from graphjson._backends.cudnn.frontend.engines import list_engines
from graphjson._backends.cudnn.frontend.gpus import ARCHITECTURES, CARDS
from graphjson._backends.cudnn.frontend.reasons import Refusal
from graphjson._backends.cudnn.frontend.targets import load_target, read_profile
from graphjson._backends.cudnn.storage.plan_file import PlanFile, encode
from graphjson._verify import resolve
from graphjson._verify.known_bugs import explain_refusal
from tests.backends.codegen.graphs import Sketch, real, tensor
from tests.backends.codegen.launching import Program
from tests.backends.cudnn.support import cudnn_is_before, h100, kinds
from tests.support import MANIFEST, resolved


def test_an_architecture_stands_for_a_card_that_has_it():
    assert all(read_profile(name).sm_version == int(name[2:]) for name in ARCHITECTURES)
    assert {f"sm{read_profile(card).sm_version}" for card in CARDS} == ARCHITECTURES.keys()
    assert read_profile("SM_80") == read_profile("A100")
    assert read_profile("RTX PRO 6000").multiprocessors == 188


@pytest.mark.cudnn
@pytest.mark.parametrize("card", [card for card in ARCHITECTURES.values() if card != "v100"])
def test_a_plan_and_a_kernel_compile_for_every_architecture(card):
    programs = (
        compile_program(identify(resolved(name)), load_target(card)) for name in ("conv_fprop", "reduction_avg")
    )
    assert [kinds(program)[0] for program in programs] == ["c", "k"]


@pytest.mark.cudnn
def test_a_small_tensor_takes_no_more_code_on_blackwell_than_a_large_one():
    def code_size(rows):
        sketch = Sketch()
        sketch.apply("SIN", tensor((rows, 8), "BFLOAT16"), into=real("BFLOAT16"))
        (kernel,) = Program(sketch.graph()).kernels
        return len(compile_kernel(kernel.source, 100))

    assert code_size(8) < 1.1 * code_size(2**20)


@pytest.mark.cudnn
@pytest.mark.parametrize("name", ["block_scale_matmul", "sdpa_mxfp8", "sdpa_mxfp8_backward"])
def test_block_scaling_and_mxfp8_compile_for_blackwell_with_every_operand(name):
    identity = identify(resolved(name))
    if "mxfp8" in name and cudnn_is_before(21):
        with pytest.raises(RunError, match=r"9\.21"):
            compile_program(identity, load_target("b200"))
        return
    (step,) = compile_program(identity, load_target("b200")).steps
    assert step.plan.variant_pack == step.operands.keys()
    assert sorted(place.position for place in step.operands.values()) == list(range(len(identity.operands)))


@pytest.mark.cudnn
def test_blackwell_quantizes_the_result_of_a_matmul():
    g = graphjson.Graph(io_data_type="BFLOAT16")
    product = g.tensor([1, 128, 128]) @ g.tensor([1, 128, 128], layout="COLUMN_MAJOR")
    values, scales = g.block_scale_quantize(product, block_size=32, axis=2)
    g.output(values, data_type="FP8_E4M3")
    g.output(scales, data_type="FP8_E8M0").reordering_type = "F8_128x4"
    (step,) = compile_program(identify(resolve(g)), load_target("b200")).steps
    assert [node.tag for node in step.graph.nodes] == ["MATMUL", "BLOCK_SCALE_QUANTIZE"]


@pytest.mark.cudnn
def test_a_plan_for_a_written_profile_is_refused_by_name_on_another_card():
    identity, a100 = identify(resolved("conv_fprop")), load_target("a100")
    file = PlanFile.parse("a.plan", encode(compile_program(identity, a100), identity, a100), identity)
    assert kinds(file.load(identity, a100)) == "c"
    with pytest.raises(RunError, match=r"compiled for device NVIDIA A100.*here it is NVIDIA H100"):
        file.load(identity, h100())


@pytest.mark.cudnn
@pytest.mark.parametrize("card", ["t4", "a100", "h100", "b200", "rtx5090"])
def test_cudnn_refuses_whatever_a_confirmed_limit_says_it_does(card):
    target = load_target(card)
    limited = [g for g in map(resolved, MANIFEST) if explain_refusal(g.nodes, target.stack, was_refused=True)]
    assert limited or card == "b200"
    for graph in limited:
        with pytest.raises(Refusal):
            list_engines(extract(graph.nodes, graph.context, as_written=True).graph, target)
