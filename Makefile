PYTHON ?= python3
EXPERIMENT ?= experiments/lora/llama-r8
BIN := .venv/bin
READY := .venv/.ready
OLDEST := 0.18.1
# Python with a pretend CUDA device.
PRETENDING := $(BIN)/python tests/pretend_cuda/launch.py
# On Linux, pip's default torch brings gigabytes of CUDA. `make CPU_TORCH=` takes it all the same.
ifeq ($(shell uname -s)$(shell command -v nvidia-smi; command -v rocm-smi; command -v xpu-smi),Linux)
CPU_TORCH ?= https://download.pytorch.org/whl/cpu
endif

.PHONY: run test test-all test-main test-gpu test-oldest test-floors
.PHONY: gpu-check gpu-check-pretend lint format schemas setup

run: $(READY)
	$(BIN)/python run.py $(EXPERIMENT)

test: lint
	$(BIN)/python -m pytest -n 2 -m 'not slow'

# The main tests run beside the other parts. Each part prints when it is done, where make can do so.
test-all: $(READY)
	@$(MAKE) --jobs=2 $(if $(filter output-sync,$(.FEATURES)),--output-sync) \
	  --no-print-directory test-main lint test-gpu test-oldest

# The quick tests, and the slow ones: every method, compiling, the browser and llama.cpp.
test-main: $(READY)
	$(BIN)/python -m pytest -n 2 $(ONLY)

test-gpu: $(READY)
	PRETEND_CARDS=2 $(PRETENDING) -m pytest tests/on_a_gpu

test-oldest: $(READY) .venv/peft-$(OLDEST)
	PYTHONPATH=$(CURDIR)/.venv/peft-$(OLDEST) $(BIN)/python -m pytest tests/oldest_peft

.venv/peft-$(OLDEST): | $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --target $@ peft==$(OLDEST)

# The lowest versions that pyproject.toml allows. That torch is a download of gigabytes.
test-floors:
	$(PYTHON) -m venv .venv/floors
	.venv/floors/bin/python -m pip install --quiet --constraint floors.txt '.[diffusion]' pytest hypothesis torchvision
	.venv/floors/bin/python -m pytest tests/oldest_peft tests/engines/transformers/tasks/test_tasks.py tests/test_measure.py

gpu-check: $(READY)
	$(BIN)/python -m benchmarks.gpu_check

gpu-check-pretend: $(READY)
	REQUIRE_PRETEND_CUDA=1 $(PRETENDING) -m benchmarks.gpu_check

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache
	@if command -v actionlint >/dev/null; then actionlint .github/workflows/*.yml docs/*.yml; else echo 'No actionlint: workflows not linted.'; fi

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

schemas: $(READY)
	$(BIN)/python -m schemas.generate

setup: $(READY)
	@echo "Ready. Next: source .venv/bin/activate"

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "adapterbench needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	@if [ -n "$(CPU_TORCH)" ]; then \
	  $(BIN)/python -m pip install --quiet --retries 0 --no-deps --constraint constraints.txt --index-url $(CPU_TORCH) torch \
	  || echo "torch's CPU build cannot be reached. Going on with pip's default build, which may be gigabytes."; \
	fi
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
