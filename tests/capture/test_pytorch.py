"""`capture` on PyTorch's CPU and meta tensors, in this process."""

import contextlib
import json
import runpy
import threading
import warnings

import pytest

import graphjson
from tests.support import cli

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:graphjson.capture")]


@pytest.fixture(autouse=True)
def _judge_in_this_process(monkeypatch):
    """Starting the judge's process would take longer than most of these tests. test_command.py has it start."""
    from graphjson._capture import judge

    monkeypatch.setattr(judge.Worker, "call", lambda self, function, *arguments: function(*arguments))
    monkeypatch.setattr(judge, "_NICENESS", 0)
    torch.manual_seed(0)


def heads(count=2, length=24, width=16, dtype=None, **options):
    return torch.randn(2, count, length, width, dtype=dtype or torch.bfloat16, requires_grad=True, **options)


def step(result):
    result.backward(torch.randn_like(result))


def _no_trial_on_the_gpu(monkeypatch):
    """Where there is a GPU, `repro` has cuDNN compile the graph, which takes far longer than the script does."""
    monkeypatch.setattr("graphjson._cli.commands.repro.missing_gpu", lambda: "none")


def kinds(paths):
    return sorted(path.name.split("-")[0] for path in paths)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv1d(4, 16, 3, padding=1)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 16, p, batch_first=True) for p in (0.0, 0.25))

    def forward(self, x):
        x = self.layers[0](self.stem(x).transpose(1, 2))
        return torch.utils.checkpoint.checkpoint(self.layers[1], x, use_reentrant=False)


def train():
    import torch.utils.checkpoint

    torch.manual_seed(0)
    model = Model()
    for _ in range(2):
        with torch.autocast("cpu"):
            step(y := model(torch.randn(2, 4, 12)))
    x = heads()
    step(F.scaled_dot_product_attention(x, x, x, dropout_p=0.5) + x)
    return [y, x.grad, *(each.grad for each in model.parameters()), torch.get_rng_state()]


@pytest.mark.parametrize("options", [{}, {"tensors": "last"}, {"check": True}])
def test_bits_and_random_numbers_do_not_change(tmp_path, options):
    plain = train()
    with graphjson.capture(tmp_path, **options) as paths:
        watched = train()
    assert all(map(torch.equal, plain, watched))
    assert kinds(paths) == ["conv_fprop", "conv_wgrad", *["sdpa"] * 3, *["sdpa_bwd"] * 3]
    assert graphjson.load(paths[1])["Q"].data_type == "BFLOAT16"
    assert "not recorded" not in paths.summary and "wrong" not in paths.summary
    origins = [json.loads(path.read_text())["graphjson_log"]["origin"].split(", ")[0] for path in paths[:6]]
    names = ["stem (Conv1d)", *(f"layers.{n}.self_attn (MultiheadAttention)" for n in (0, 1))]
    assert origins == names + names[::-1]


def test_the_programs_own_modes_see_the_same_operators(tmp_path):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.seen.append(func)
            return func(*args, **kwargs or {})

    def operators(context):
        with context, Listing() as mode:
            mode.seen = []
            train()
        return mode.seen

    assert operators(contextlib.nullcontext()) == operators(graphjson.capture(tmp_path, tensors="nonfinite"))


def _masked():
    mask = torch.rand(2, 1, 24, 24) > 0.3
    mask[:, :, 5] = False  # a row that sees no key
    step(F.scaled_dot_product_attention(heads(), heads(), heads(), mask))


def _in_math(function):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        function()


def _biased(module, *shape):
    nn.init.constant_(module.bias, 30)
    step(module.bfloat16()(torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)))


RIGHT = {
    "causal": lambda: step(F.scaled_dot_product_attention(heads(), heads(length=40), heads(length=40), is_causal=True)),
    "grouped": lambda: step(F.scaled_dot_product_attention(heads(4), heads(), heads(), scale=0.3, enable_gqa=True)),
    "masked": _masked,
    "masked in math": lambda: _in_math(_masked),
    "one tensor in math": lambda: _in_math(
        lambda: step(F.scaled_dot_product_attention(*[heads(dtype=torch.float)] * 3))
    ),
    "three axes": lambda: step(F.scaled_dot_product_attention(heads()[0], heads()[0], heads()[0])),
    "1-D": lambda: _biased(nn.Conv1d(4, 8, 3, 2), 2, 4, 20),
    "transposed": lambda: _biased(nn.ConvTranspose2d(4, 8, 3, 2, 1, 1, groups=2), 2, 4, 6, 6),
    "3-D": lambda: step(nn.Conv3d(2, 4, 2, padding="same", bias=False)(torch.randn(1, 2, 4, 5, 6, requires_grad=True))),
}


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("name", RIGHT)
def test_right_calls_match_and_so_do_their_scripts(tmp_path, name, capsys, monkeypatch):
    if name not in ("grouped", "1-D", "transposed", "3-D"):
        _no_trial_on_the_gpu(monkeypatch)
    with graphjson.capture(tmp_path / "graphs", tensors="last", check=True) as paths:
        RIGHT[name]()
    assert paths.is_clean and paths.summary.count("1 matches") == len(paths) > 1, paths.summary
    for path in paths:
        tensors = path.with_suffix(".safetensors")
        if not tensors.exists():  # on the CPU, a convolution's result holds its bias, and so has a graph with that
            (tensors,) = (each for each in path.parent.glob("*.safetensors") if each.with_suffix(".json") not in paths)
        written = cli("repro", tensors.with_suffix(".json"), "--inputs", tensors, "-o", tmp_path / path.stem)
        assert written.status == 0, written.err
        assert runpy.run_path(tmp_path / path.stem / "repro_torch.py")["main"]() == 0, capsys.readouterr().out


def test_inference_threads_and_meta_tensors_are_seen(tmp_path):
    def infer():
        with torch.inference_mode():
            F.scaled_dot_product_attention(heads(), heads(), heads())
            F.conv2d(torch.empty(64, 64, 4096, 4096, device="meta"), torch.empty(64, 64, 3, 3, device="meta"))
            F.scaled_dot_product_attention(*(heads(length=2**20, device="meta") for _ in "qkv"))

    with graphjson.capture(tmp_path, check=True) as paths:
        (thread := threading.Thread(target=infer)).start()
        thread.join()
    assert kinds(paths) == ["conv_fprop", "sdpa", "sdpa"] and not paths.is_clean
    assert "#2 and #3: the values of some calls were not seen" in paths.summary
    infer()
    assert len(list(tmp_path.iterdir())) == 3


def test_compiled_code_gives_the_same_graphs_and_is_compiled_alike(tmp_path):
    from torch._dynamo.testing import CompileCounterWithBackend

    def model(q, w):
        o = F.scaled_dot_product_attention(q * 2, q * 3, q * 4, is_causal=True)
        return F.conv2d(F.scaled_dot_product_attention(o * 1, q * 5, q * 6, dropout_p=0.5), w)

    def run(folder, function):
        with graphjson.capture(tmp_path / folder) as paths:
            step(function(heads(), torch.randn(4, 2, 1, 1, dtype=torch.bfloat16)))
        return paths

    counter = CompileCounterWithBackend("aot_eager")
    eager, compiled = run("eager", model), run("compiled", torch.compile(model, backend=counter, fullgraph=True))
    assert sorted(path.name for path in compiled) == sorted(path.name for path in eager)
    assert counter.frame_count == 1 and "math, traced" in compiled.summary


def test_seeing_nothing_or_no_graph_is_no_success(tmp_path):
    with pytest.warns(RuntimeWarning, match="no graph was seen"), graphjson.capture(tmp_path) as paths:
        torch.ones(2) + 1
    assert not paths.is_clean
    with graphjson.capture(tmp_path, check=True) as paths, torch.no_grad():
        x = torch.randn(2, 8, 16)
        nn.MultiheadAttention(16, 2, batch_first=True).eval()(x, x, x, need_weights=False)
        F.conv1d(x.long(), x.long())
        F.conv1d(x, x)
    assert "1 call: the fast path of nn.MultiheadAttention" in paths.summary and "torch.int64" in paths.summary
    assert len(paths) == 1 and not paths.is_clean


def test_a_bad_input_is_not_blamed_and_an_overflow_is_told_from_a_fault(tmp_path):
    x, w = torch.ones(1, 4, 8, dtype=torch.float16), torch.ones(4, 4, 1, dtype=torch.float16)
    with graphjson.capture(tmp_path / "passed", tensors="nonfinite") as paths:
        F.conv1d(x * 60000 / 4, w)  # only the sum of the whole output overflows
        F.conv1d(x * torch.nan, w)
    assert "was given NaN or infinity in X: call 2" in paths.summary and paths.is_clean
    assert not list(tmp_path.glob("*/*.safetensors"))
    with graphjson.capture(tmp_path / "made", tensors="nonfinite") as paths:
        for _ in range(2):
            F.conv1d(F.conv1d(x * 60000, w), w)
    assert "from finite inputs: call 1," in paths.summary and "not the kernel" in paths.summary
    assert len(list(tmp_path.glob("*/*.safetensors"))) == 1 and not paths.is_clean


def test_a_fault_of_ours_is_reported_and_ends_nothing(tmp_path, monkeypatch):
    from graphjson._capture import recorder

    monkeypatch.setattr(recorder, "save_document", lambda *_: 1 / 0)
    with warnings.catch_warnings(action="error"), pytest.raises(KeyError), graphjson.capture(tmp_path) as paths:
        assert F.conv1d(torch.ones(1, 1, 3), torch.ones(1, 1, 3)).item() == 3
        with pytest.raises(RuntimeError, match="channels"):
            F.conv1d(torch.ones(1, 1, 3), torch.ones(1, 2, 3))
        raise KeyError
    assert "ZeroDivisionError" in paths.summary and not paths.is_clean


def test_new_shapes_stop_at_the_limit_and_are_still_watched(tmp_path, monkeypatch):
    from graphjson._capture import recorder

    monkeypatch.setattr(recorder, "MOST_GRAPHS", 3)
    with graphjson.capture(tmp_path, tensors="nonfinite") as paths:
        for length in range(1, 20):
            F.conv1d(torch.full((1, 2, length), 3e38 if length == 19 else 1.0), torch.ones(1, 2, 1))
    assert len(paths) == 3 and "no graph for 16 calls: graphs after the first 3" in paths.summary
    assert [path.name[:20] for path in tmp_path.glob("*.safetensors")] == ["conv_fprop-1x2x1x19-"]


def test_later_calls_are_judged_ever_more_rarely_and_no_file_is_replaced(tmp_path):
    convolution, x = nn.Conv1d(2, 2, 1, bias=False), torch.randn(1, 2, 16)
    with graphjson.capture(tmp_path, check=True) as first:
        for _ in range(100):
            convolution(x)
    assert "4 matches" in first.summary
    with graphjson.capture(tmp_path) as again:
        convolution(x)
    first[0].write_text("mine")
    with graphjson.capture(tmp_path) as other:
        convolution(x)
    assert again == first and other[0].stem == f"{first[0].stem}-2" and first[0].read_text() == "mine"


@pytest.mark.skipif(torch.__version__ < "2.14", reason="this PyTorch has another varlen_attn, or none")
@pytest.mark.parametrize("window", [(-1, -1), (2, 0)])
def test_packed_sequences_are_judged_in_flash_attentions_conventions(tmp_path, window, capsys, monkeypatch):
    """The CPU has no such kernel, so one is written here: a window counts from the last key, and lse is by head."""
    from torch.nn.attention.varlen import varlen_attn

    if window != (-1, -1):
        _no_trial_on_the_gpu(monkeypatch)

    def attend(q, k, v, cu_q, cu_k):
        os, lses = [], []
        for n in range(len(cu_q) - 1):
            a, b, c = (t[cu[n] : cu[n + 1]].transpose(0, 1).float() for t, cu in ((q, cu_q), (k, cu_k), (v, cu_k)))
            seen = torch.ones(a.size(1), b.size(1), dtype=torch.bool)
            diagonal = b.size(1) - a.size(1)
            seen = seen if window[0] < 0 else seen.tril(diagonal).triu(diagonal - window[0])
            scores = (a @ b.mT / 4).masked_fill(~seen, -torch.inf)
            os.append((scores.softmax(-1) @ c).transpose(0, 1))
            lses.append(scores.logsumexp(-1))
        return torch.cat(os), torch.cat(lses, 1)

    def forward(q, k, v, cu_q, cu_k, *_, **__):
        o, lse = attend(q, k, v, cu_q, cu_k)
        return o.to(q.dtype), lse, *torch.empty(3, 0)

    def backward(do, q, k, v, o, lse, cu_q, cu_k, *_, **__):
        return tuple(each.clone() for each in gradients)

    q, (k, v) = torch.randn(9, 2, 16).bfloat16().requires_grad_(), torch.randn(2, 14, 2, 16).bfloat16().requires_grad_()
    cu_q, cu_k = torch.tensor([[0, 3, 9], [0, 6, 14]], dtype=torch.int32)
    do = torch.randn_like(q)
    gradients = torch.autograd.grad(attend(q, k, v, cu_q, cu_k)[0], (q, k, v), do.float())
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        with graphjson.capture(tmp_path / "graphs", tensors="last", check=True) as paths:
            varlen_attn(q, k, v, cu_q, cu_k, 6, 8, window_size=window).backward(do)
        assert paths.is_clean and kinds(paths) == ["sdpa", "sdpa_bwd"], paths.summary
        for path in paths:
            assert cli("repro", path, "--inputs", path.with_suffix(".safetensors"), "-o", tmp_path).status == 0
            assert runpy.run_path(tmp_path / "repro_torch.py")["main"]() == 0, capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_gives_its_graph_or_is_named(tmp_path):
    from torch.nn.attention.flex_attention import flex_attention

    x, slopes = torch.randn(1, 2, 16, 16), torch.rand(2)
    with graphjson.capture(tmp_path) as paths:
        o = flex_attention(x, x, x, lambda score, b, h, q, k: score.tanh() + slopes[h] * (k - q))
        flex_attention(x, x, x, lambda score, b, h, q, k: score.atan())
    (path,) = paths
    graph = graphjson.load(path)
    (table,) = (tensor.name for tensor in graph.inputs if tensor.name not in "QKV")
    assert graphjson.compare(graph, {"O": o}, inputs={**dict.fromkeys("QKV", x), table: slopes}, only=["O"])
    assert "atan" in paths.summary
