PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := fixtures/graphs/sdpa_ragged_shared_offset

# What cuDNN needs to compile for a GPU that is not there: NVIDIA's user-mode driver library.
COMPAT := $(CURDIR)/.cache/compat
# The oldest supported cuDNN, beside the newest one in the environment.
OLDEST := $(CURDIR)/.cache/cudnn-9.19
WITH_CUDNN := GRAPHJSON_REQUIRE_CUDNN=1 LD_LIBRARY_PATH=$(COMPAT)/cuda-compat

.PHONY: demo test lint generate test-cudnn test-gpu benchmark

demo: $(VENV)/.core
	$(BIN)/graphjson validate $(DEMO).json --inputs $(DEMO).inputs.safetensors
	$(BIN)/python -c 'import graphjson; print(graphjson.dumps(graphjson.load("$(DEMO).json")), end="")' \
		| cmp - $(DEMO).json && echo "round trip: the same, byte for byte"
	$(BIN)/graphjson run $(DEMO).json --inputs $(DEMO).inputs.safetensors

test: $(VENV)/.dev
	$(BIN)/pytest -n auto -m "not cudnn and not gpu"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict graphjson
	$(BIN)/lint-imports

generate: $(VENV)/.dev
	$(BIN)/python -m tools.generate
	$(BIN)/python -m tools.generate_builder
	$(BIN)/python -m tools.backend_table

test-cudnn: $(VENV)/.gpu $(COMPAT)/cuda-compat $(OLDEST)/nvidia
	$(WITH_CUDNN) $(BIN)/pytest -n auto -m "cudnn and not gpu"
	$(WITH_CUDNN):$(OLDEST)/nvidia/cudnn/lib $(BIN)/pytest -n auto -m "cudnn and not gpu"

test-gpu: $(VENV)/.gpu
	$(BIN)/pytest -n 4 -m gpu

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

$(COMPAT)/cuda-compat:
	micromamba create --quiet --yes --prefix $(COMPAT) --channel conda-forge cuda-compat

$(OLDEST)/nvidia: | $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $(OLDEST) "nvidia-cudnn-cu13==9.19.0.*"
