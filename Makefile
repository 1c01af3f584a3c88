PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := fixtures/graphs/sdpa_ragged_shared_offset

# What cuDNN needs to compile for a GPU that is not there: NVIDIA's user-mode driver library.
COMPAT := $(CURDIR)/.cache/compat
# The oldest supported cuDNN, beside the newest one in the environment.
OLDEST := $(CURDIR)/.cache/cudnn-9.19
WITH_CUDNN := GRAPHJSON_REQUIRE_CUDNN=1 LD_LIBRARY_PATH=$(COMPAT)/cuda-compat
# PyTorch pins a cuDNN of its own, so the tests that need it have environments of their own.
SIMULATED := $(CURDIR)/.cache/simulated
FRAMEWORKS := $(CURDIR)/.cache/frameworks
WITH_PYTORCH := -e ".[gpu]" hypothesis matplotlib pytest pytest-xdist "torch~=2.14.0"
# A worker ends when a kernel faults, and each fault takes a new one.
GPU_TESTS := -m "gpu or torch" --max-worker-restart=500

# The core dependencies at the lowest versions that pyproject.toml allows.
LOWEST := $(CURDIR)/.cache/lowest
USE_DEPENDENCIES := tests/serde tests/arrays tests/inputs tests/compare tests/reference tests/builder tests/verify tests/cli/test_validate.py

.PHONY: demo test test-lowest lint generate test-cudnn test-simulated test-gpu benchmark

demo: $(VENV)/.core
	$(BIN)/graphjson validate $(DEMO).json --inputs $(DEMO).inputs.safetensors
	$(BIN)/python -c 'import graphjson; print(graphjson.dumps(graphjson.load("$(DEMO).json")), end="")' \
		| cmp - $(DEMO).json && echo "round trip: the same, byte for byte"
	$(BIN)/graphjson run $(DEMO).json --inputs $(DEMO).inputs.safetensors

test: $(VENV)/.dev
	$(BIN)/pytest -n auto -m "not cudnn and not gpu and not torch"

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -n auto -m "not cudnn and not gpu and not torch and not install" $(USE_DEPENDENCIES)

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

test-cudnn: $(VENV)/.gpu $(COMPAT)/cuda-compat $(OLDEST)/nvidia
	$(WITH_CUDNN) $(BIN)/pytest -n auto -m "cudnn and not gpu and not torch"
	$(WITH_CUDNN):$(OLDEST)/nvidia/cudnn/lib $(BIN)/pytest -n auto -m "cudnn and not gpu and not torch and not fetches"

test-simulated: $(SIMULATED)/.installed $(COMPAT)/cuda-compat
	GRAPHJSON_REQUIRE_GPU=1 $(WITH_CUDNN) $(SIMULATED)/bin/pytest -p tests.simulated.plugin -n auto $(GPU_TESTS)

test-gpu: $(VENV)/.core
	@$(BIN)/python -c 'from graphjson._backends.cudnn.frontend.libraries import missing_device; raise SystemExit(missing_device())'
	$(MAKE) $(FRAMEWORKS)/.installed
	GRAPHJSON_REQUIRE_GPU=1 $(FRAMEWORKS)/bin/pytest -n 4 $(GPU_TESTS)

benchmark: $(VENV)/.gpu
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@

$(VENV)/.gpu: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet -e ".[gpu]"
	touch $@

$(SIMULATED)/.installed: pyproject.toml
	$(PYTHON) -m venv $(SIMULATED)
	$(SIMULATED)/bin/python -m pip install --quiet $(WITH_PYTORCH)
	touch $@

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet -e . hypothesis pytest pytest-xdist \
		$$(sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
	touch $@

$(FRAMEWORKS)/.installed: pyproject.toml
	$(PYTHON) -m venv $(FRAMEWORKS)
	$(FRAMEWORKS)/bin/python -m pip install --quiet $(WITH_PYTORCH) cupy-cuda13x "jax[cuda13]"
	touch $@

$(COMPAT)/cuda-compat:
	micromamba create --quiet --yes --prefix $(COMPAT) --channel conda-forge cuda-compat

$(OLDEST)/nvidia: | $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $(OLDEST) "nvidia-cudnn-cu13==9.19.0.*"
