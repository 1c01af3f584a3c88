PYTHON ?= python3
VENV ?= .venv
# How many more processes run the tests. With 0, pytest runs them itself.
WORKERS ?= auto
BIN := $(VENV)/bin
DEMO := fixtures/graphs/sdpa_ragged_shared_offset
# Python compiles only the modules that are used, and only once, although tests start many processes.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# uv unpacks gigabytes of wheels in half of pip's time. What users install with pip is still installed with pip.
UV := $(CURDIR)/.cache/uv
UNPACK := UV_HTTP_TIMEOUT=180 $(UV)/bin/uv pip install --quiet --cache-dir $(UV)/cache --python
# Every core has a worker, so more threads would only wait for each other.
ONE_THREAD := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1

# What cuDNN needs to compile for a GPU that is not there: NVIDIA's user-mode driver library.
COMPAT := $(CURDIR)/.cache/compat
# The oldest supported cuDNN, beside the newest one in the environment.
OLDEST := $(CURDIR)/.cache/cudnn-9.19
WITH_CUDNN := $(ONE_THREAD) GRAPHJSON_REQUIRE_CUDNN=1 LD_LIBRARY_PATH=$(COMPAT)/cuda-compat
# Only what cuDNN accepts, and with which engine, depends on its version.
BY_VERSION := tests/backends/cudnn tests/builder tests/importers tests/debug/test_support.py tests/debug/repro/test_engines.py \
	--ignore tests/backends/cudnn/test_frontend_guards.py --ignore tests/backends/cudnn/test_new_declarations.py
# PyTorch pins a cuDNN of its own, so the tests that need it have environments of their own.
SIMULATED := $(CURDIR)/.cache/simulated
FRAMEWORKS := $(CURDIR)/.cache/frameworks
WITH_PYTORCH := -e ".[gpu]" hypothesis matplotlib pytest pytest-xdist "torch~=2.14.0"
# A user's environment: PyTorch for CUDA 12 comes first, and graphjson's wheel after it.
CUDA12 := $(CURDIR)/.cache/cuda12
# A worker ends when a kernel faults, and each fault takes a new one.
GPU_TESTS := -m "gpu or torch or jax" --max-worker-restart=500

# The core dependencies at the lowest versions that pyproject.toml allows.
LOWEST := $(CURDIR)/.cache/lowest
USE_DEPENDENCIES := tests/serde tests/arrays tests/inputs tests/compare tests/reference tests/builder tests/verify tests/cli/test_validate.py

CORE_TESTS := not cudnn and not gpu and not torch and not jax and not cuda12

.PHONY: demo test test-lowest lint generate test-cudnn test-newest-cudnn test-oldest-cudnn test-simulated test-cuda12 \
	test-gpu benchmark shared-tools

demo: $(VENV)/.core
	$(BIN)/graphjson validate $(DEMO).json --inputs $(DEMO).inputs.safetensors
	$(BIN)/python -c 'import graphjson; print(graphjson.dumps(graphjson.load("$(DEMO).json")), end="")' \
		| cmp - $(DEMO).json && echo "round trip: the same, byte for byte"
	$(BIN)/graphjson run $(DEMO).json --inputs $(DEMO).inputs.safetensors

test: $(VENV)/.dev
	$(ONE_THREAD) $(BIN)/pytest -n $(WORKERS) --dist worksteal -m "$(CORE_TESTS)"

test-lowest: $(LOWEST)/.installed
	$(ONE_THREAD) $(LOWEST)/bin/pytest -n $(WORKERS) --dist worksteal -m "$(CORE_TESTS) and not install" $(USE_DEPENDENCIES)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict graphjson
	$(BIN)/lint-imports

generate: $(VENV)/.dev
	$(BIN)/python -m tools.generate
	$(BIN)/python -m tools.generate_builder
	$(BIN)/python -m tools.backend_table
	$(BIN)/python -m tools.known_bugs_page

test-cudnn: test-newest-cudnn test-oldest-cudnn

test-newest-cudnn: $(VENV)/.gpu $(COMPAT)/cuda-compat $(OLDEST)/nvidia
	$(WITH_CUDNN) $(BIN)/pytest -n $(WORKERS) --dist worksteal -m "cudnn and not gpu and not torch"

test-oldest-cudnn: $(VENV)/.gpu $(COMPAT)/cuda-compat $(OLDEST)/nvidia
	$(WITH_CUDNN):$(OLDEST)/nvidia/cudnn/lib $(BIN)/pytest -n $(WORKERS) --dist worksteal -m "cudnn and not gpu and not torch" $(BY_VERSION)

test-simulated: $(SIMULATED)/.installed $(COMPAT)/cuda-compat
	GRAPHJSON_REQUIRE_GPU=1 $(WITH_CUDNN) $(SIMULATED)/bin/pytest -p tests.simulated.plugin -n $(WORKERS) $(GPU_TESTS)

test-cuda12: $(CUDA12)/before-graphjson.txt $(COMPAT)/cuda-compat
	rm -rf $(CUDA12)/wheel
	$(CUDA12)/bin/pip wheel --quiet --no-deps --wheel-dir $(CUDA12)/wheel .
	$(CUDA12)/bin/pip uninstall --quiet --yes graphjson
	$(CUDA12)/bin/python $(INSTALL) "$$(echo $(CUDA12)/wheel/*.whl)[gpu]" hypothesis pytest pytest-xdist
	$(WITH_CUDNN) $(CUDA12)/bin/pytest -n $(WORKERS) --dist worksteal -m "cuda12 or torch and not gpu" tests/test_cuda12.py tests/capture

test-gpu: $(VENV)/.core
	@$(BIN)/python -c 'from graphjson._backends.cudnn.frontend.libraries import missing_device; raise SystemExit(missing_device())'
	$(MAKE) $(FRAMEWORKS)/.installed
	GRAPHJSON_REQUIRE_GPU=1 $(FRAMEWORKS)/bin/pytest -n 4 $(GPU_TESTS)

benchmark: $(VENV)/.gpu
	$(BIN)/python -m benchmarks

# What several of the targets need, so that they can then run at the same time.
shared-tools: $(UV)/bin/uv $(COMPAT)/cuda-compat

$(UV)/bin/uv:
	$(PYTHON) -m venv $(UV)
	$(UV)/bin/python $(INSTALL) uv

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) -e ".[dev]"
	touch $@

$(VENV)/.gpu: $(VENV)/.dev | $(UV)/bin/uv
	$(UNPACK) $(BIN)/python -e ".[cu13]"
	touch $@

$(SIMULATED)/.installed: pyproject.toml | $(UV)/bin/uv
	$(PYTHON) -m venv $(SIMULATED)
	$(UNPACK) $(SIMULATED)/bin/python $(WITH_PYTORCH) "jax==0.10.2"
	touch $@

$(CUDA12)/before-graphjson.txt: | $(UV)/bin/uv
	$(PYTHON) -m venv --clear $(CUDA12)
	$(UNPACK) $(CUDA12)/bin/python "torch==2.8.0"
	$(CUDA12)/bin/pip freeze > $@

$(LOWEST)/.installed: pyproject.toml | $(UV)/bin/uv
	$(PYTHON) -m venv $(LOWEST)
	$(UNPACK) $(LOWEST)/bin/python -e . hypothesis pytest pytest-xdist \
		$$(sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
	touch $@

$(FRAMEWORKS)/.installed: pyproject.toml | $(UV)/bin/uv
	$(PYTHON) -m venv $(FRAMEWORKS)
	$(UNPACK) $(FRAMEWORKS)/bin/python $(WITH_PYTORCH) cupy-cuda13x "jax[cuda13]"
	touch $@

$(COMPAT)/cuda-compat:
	micromamba create --quiet --yes --prefix $(COMPAT) --channel conda-forge cuda-compat

$(OLDEST)/nvidia: | $(BIN)/python $(UV)/bin/uv
	$(UNPACK) $(BIN)/python --no-deps --target $(OLDEST) "nvidia-cudnn-cu13==9.19.0.*"
