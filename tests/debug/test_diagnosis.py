"""`extract` explains the errors that people paste. The texts are model-made, in the forms that each library prints."""

import re

import pytest

from graphjson._debug.diagnosis.clues import Line, find_clues, known_errors
from tests.importers.logs.support import entry, extract, extract_paths, whole

NOT_COMPILED = "CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED; Reason: no kernel at: result != NVRTC_SUCCESS"
NO_PLANS = "RuntimeError: cuDNN Frontend error: [cudnn_frontend] Error: No valid execution plans built."
NO_HANDLE = "E0101 cuda_dnn.cc:1] Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR"
SDPA = "    o = torch.nn.functional.scaled_dot_product_attention(q, k, v)\n"
#: Each text with its fault, words of the explanation, and words of the next command. There is one for each entry.
ERRORS = [
    ("E0101 cuda_dnn.cc:8] Unable to register cuDNN factory: one has been registered", "", "stops nothing", ""),
    ("UserWarning: Plan failed with a cudnnException: CUDNN_STATUS_NOT_SUPPORTED", "", "went on to the next", ""),
    ("Trying algorithm eng0{} for conv is taking a while...", "", "stops nothing", ""),
    (f"Loaded runtime CuDNN library: 9.1.0 but source was compiled with: 9.8.0.\n{NO_HANDLE}",
     "installation", "cuDNN 9.1.0", "LD_DEBUG"),
    ("XlaRuntimeError: <unknown cudnn status: 1002>", "installation", "SUBLIBRARY_VERSION_MISMATCH (1002)", "LD_DEBUG"),
    (f"Could not load library libnvrtc.so.12.\n{NO_PLANS}", "installation", "could not load NVRTC", "LD_DEBUG"),
    ("Unable to load any of {libcudnn_ops.so.9.1.0, libcudnn_ops.so}", "installation", "not be loaded", "LD_DEBUG"),
    ("an error before creating cudnn handle (35): cudaErrorInsufficientDriver", "installation", "580", "nvidia-smi"),
    ("NVIDIA B200, cuDNN 9.5.1\ncuDNN error: CUDNN_STATUS_ARCH_MISMATCH", "installation", "cuDNN 9.7", "pip list"),
    (entry("cudnnBackendFinalize", f"Error: {NOT_COMPILED}", severity="E") + NO_PLANS,
     "installation", NOT_COMPILED, "pip list"),
    (f"e! Error: CUDNN_STATUS_EXECUTION_FAILED; Reason: k->loadModule()\n{NO_PLANS}", "installation", "driver", "smi"),
    ("RuntimeError: Unsupported graph JSON version. Expected 2.0", "installation", "graphjson upgrade", "pip list"),
    (f"{SDPA}cuDNN SDPA execution failed with code 11: err 2 != CUDA_SUCCESS", "launch", "new shape", "nvidia-smi"),
    ("CUDA error: device-side assert triggered\ncuDNN error: CUDNN_STATUS_MAPPING_ERROR", "launch", "label", "sanit"),
    (f"{SDPA}torch.AcceleratorError: CUDA error: misaligned address", "launch", "bias or a mask", "capture"),
    ("CUDA error: an illegal memory access was encountered", "launch", "need not be cuDNN's", "sanitizer"),
    ("H100, cuDNN version 8200\nDetected cudnn out-of-bounds write", "installation", "needs cuDNN 8.6", "pip list"),
    (f"{NO_HANDLE}\nMemory usage: 9437184 bytes free, 9 total.\njax.errors", "launch", "Only 9 MiB", "nvidia-smi"),
    ("flashinfer.py, in bmm_fp8\nRuntimeError: Plan index 4 is invalid", "launch", "FlashInfer, matmul", "extract"),
    ("RuntimeError: Variant pack expected uid 7 but not found.", "launch", "has no buffer", "extract"),
    ("cuDNN error: CUDNN_STATUS_BAD_PARAM_STREAM_MISMATCH", "launch", "another GPU", "backend.log"),
    ("E0101 conv_algorithm_picker.cc:1] Results do not match the reference.", "graph", "tolerance", "extract"),
    ("ValueError: No dot product attention backend is available", "graph", "Transformer Engine", "NVTE_DEBUG=1"),
    ("Tesla T4\nRuntimeError: No available kernel. Aborting execution.", "graph", "needs SM80", "capture"),
    ("cudnnGraphNotSupportedError: Dynamic shapes requires cuDNN v9.18.0", "installation", "lacks", "LD_DEBUG"),
    ("jax/_src/nn.py\nNotImplementedError: The head dim must be <= 128", "graph", "JAX, attention", "extract"),
    ("Tesla V100-SXM2\nRuntimeError: GET was unable to find an engine", "installation", "9.10 is the", "backend"),
    (f"torch 2.9.0+cu128 on NVIDIA B300\n{NO_PLANS}", "installation", "NVRTC 12.8 is too old for SM103", "pip list"),
    (f"{SDPA}RuntimeError: Expected mha_graph->execute(handle).is_good() to be true", "launch", "offsets", "capture"),
    ("[E:onnxruntime:, a.cc:1 Call] CUDNN_FE failure 8: HEURISTIC_QUERY_FAILED ; GPU=0 ; hostname=box ; expr=build()",
     "graph", "HEURISTIC_QUERY_FAILED ; expr=build()", "extract"),
    ("CUDNN failure 3: CUDNN_STATUS_BAD_PARAM ; expr=cudnnAddTensor(handle)", "graph", "older API", "grep -m1"),
    ("RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.", "graph", "not contiguous", "capture"),
    ("fused_attn_fp8.cu:1 in function f: cuDNN Error: CUDNN_STATUS_BAD_PARAM. For more information, enable cuDNN error "
     "logging", "graph", "BAD_PARAM\nsetting: Transformer Engine, attention", "extract"),
    ("RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", "launch", "free memory", "backend.log"),
    ("XlaRuntimeError: Failed to determine best cudnn convolution algorithm", "launch", "PREALLOCATE", "backend.log"),
    ("RuntimeError: cuDNN Frontend error: a rule of the future", "graph", "a rule of the future", "capture"),
    ("Kernel: cudnn_generated_fort_native_sm120_matMul_pointwise_knob_3", "launch", "matmul, pointwise", "extract"),
]  # fmt: skip


def clues(text):
    return find_clues(Line("", line) for line in text.splitlines())


def test_each_entry_of_the_catalogue_has_an_example():
    assert [clues(text).error for text, *_ in ERRORS] == list(range(len(known_errors()["errors"])))


@pytest.mark.parametrize("text, fault, said, command", ERRORS, ids=range(len(ERRORS)))
def test_an_error_is_explained_whatever_its_prefix(text, fault, said, command, tmp_path):
    for prefix in ("", "2026-01-01 10:00:00 [rank3]: "):
        status, _, err, _ = extract(tmp_path, re.sub("(?m)^", prefix, text))
        assert status == 2 and said in err
        assert re.findall(r"^fault: most likely in the (\w+)", err, re.MULTILINE) == [fault] * bool(fault)
        assert not fault or (err.splitlines()[-1].startswith("next") and command in err.splitlines()[-1])


@pytest.mark.parametrize(
    "text, facts",
    [
        ("NVIDIA H100, cudnn: 91002, nvidia-cuda-nvrtc-cu12 12.8.93", (90, (9, 10, 2), (12, 8))),
        ("compute capability (8, 6), nvidia-cudnn-cu12==9.5.1.17", (86, (9, 5, 1), None)),
        ("CUDA capability sm_120 is not among sm_50 sm_90", (120, None, None)),
        ("supports sm_50 sm_90 with cuDNN 9.1 and cuDNN 9.8", (None, None, None)),
        ("sm80_xmma_fprop_implicit_gemm_cudnn. Require cuDNN 9.* and CUDA 12.*", (None, None, None)),
    ],
)
def test_a_gpu_or_a_version_counts_only_if_the_text_leaves_no_doubt(text, facts):
    found = clues(text)
    assert (found.sm_version, found.cudnn, found.nvrtc) == facts


def test_an_engine_for_another_gpu_is_no_fault_of_the_installation(tmp_path):
    refusal = '{"engineId":1,"smVersion":900}\n  Warning: CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH; Reason: not 900'
    err = extract(tmp_path, f"RuntimeError: No valid engine configs for Matmul_\n{refusal}").err
    assert "in the graph" in err and "reason: CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH; Reason: not 900" in err


def test_a_kernel_that_does_not_compile_is_blamed_on_nvrtc_where_the_gpu_needs_a_new_one(tmp_path):
    log = whole("not-compiled")
    assert "NVRTC failed" in (err := extract(tmp_path, log).err) and "next: graphjson compile" in err

    err = extract(tmp_path, log.replace('"smVersion":900', '"smVersion":1030').replace("val=900;", "val=1030;")).err
    assert "1. SM103 needs NVRTC 12.9" in err and "next: python -m pip list" in err


def test_an_error_far_from_both_ends_of_a_log_is_found(tmp_path):
    steps = "step 1, loss 0.5\n" * 60_000
    err = extract(tmp_path, f"{steps}Traceback (most recent call last):\n{NO_HANDLE}\n{steps}").err
    assert "0.log:60002: Could not create cudnn handle" in err


def test_a_good_log_and_the_code_beside_it_get_no_diagnosis(tmp_path):
    (tmp_path / "train.log").write_text(whole("built") + ERRORS[0][0])
    (tmp_path / "train.py").write_text("# retry on CUDNN_STATUS_INTERNAL_ERROR")
    assert "meaning:" not in extract_paths(tmp_path / "out", tmp_path).err
