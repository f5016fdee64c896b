# Targets install their dependencies in .venv and .local. `up` and `down` need only Docker.

PYTHON ?= python3
VENV_BIN := .venv/bin
INSTALL_STAMP := .venv/.installed
DEMO_COMMAND := $(VENV_BIN)/markprobe audit hf/HuggingFaceTB/SmolLM2-135M-Instruct
BENCHMARKS = $(filter-out calibrate gpu reproduce,$(basename $(notdir $(shell grep -l '^if __name__' benchmarks/*.py))))
STUB_DIRECTORY ?= protos
DEVICE ?= cuda
# These tests assert on the memory usage and errors of running servers, which depend on system load.
SERIAL_TESTS := tests/probe/test_triton.py tests/stack

# protoc looks up its plugins on PATH.
export PATH := $(CURDIR)/$(VENV_BIN):$(PATH)

.PHONY: help install demo test test-slow test-gpu gpu-tests gpu-benchmark lint protos up up-local down calibrate bench reproduce

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 12

install: $(INSTALL_STAMP) ## Install markprobe and the development tools in .venv

$(INSTALL_STAMP): pyproject.toml constraints.txt
	test -x $(VENV_BIN)/python || $(PYTHON) -m venv .venv
	$(VENV_BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALL_STAMP) ## Audit a real model with and without a watermark, then with text access only
	$(DEMO_COMMAND) --tests paired-dip --watermark kgw:gamma=0.25,delta=2 --expect watermarked
	$(DEMO_COMMAND) --tests paired-dip --expect unmarked
	$(DEMO_COMMAND) --access text --watermark gumbel --seed 1 --verdict-only --expect watermarked

test: $(INSTALL_STAMP) ## Run the tests
	OMP_NUM_THREADS=1 $(VENV_BIN)/pytest --numprocesses 2 --dist loadfile $(addprefix --ignore ,$(SERIAL_TESTS) tests/gpu)
	$(VENV_BIN)/pytest $(SERIAL_TESTS)

test-slow: $(INSTALL_STAMP) ## Run the tests marked `slow`
	$(VENV_BIN)/pytest -m slow

gpu-tests gpu-benchmark: export MARKPROBE_LAB_DEVICE = $(DEVICE)
gpu-tests gpu-benchmark: export HF_HUB_OFFLINE = 1
gpu-tests gpu-benchmark: export USE_HUB_KERNELS = 0
test-gpu: gpu-tests gpu-benchmark ## Test and benchmark the lab on a GPU, or with tiny models if DEVICE=cpu

# On the CPU, `make test` already runs tests/lab.
gpu-tests: $(INSTALL_STAMP)
	$(VENV_BIN)/pytest -m 'not slow and not pretrained' tests/gpu $(if $(filter cpu,$(DEVICE)),,tests/lab)

gpu-benchmark: $(INSTALL_STAMP)
	$(VENV_BIN)/python -m benchmarks.gpu $(if $(filter cpu,$(DEVICE)),--repeats 1)

lint: $(INSTALL_STAMP) ## Check style, types, import rules, the API and its stubs
	$(VENV_BIN)/ruff check .
	$(VENV_BIN)/ruff format --check .
	$(VENV_BIN)/mypy
	$(VENV_BIN)/mypy deploy/triton/models/lab/1/model.py
	$(VENV_BIN)/lint-imports
	$(VENV_BIN)/buf lint protos
	output_directory=$$(mktemp -d) && trap 'rm -r "$$output_directory"' EXIT && \
	$(MAKE) --silent protos STUB_DIRECTORY="$$output_directory" && \
	diff -rq -x '*.proto' -x '__*__*' "$$output_directory/markprobe_api/v1" protos/markprobe_api/v1 || \
	{ echo 'The stubs are stale: run `make protos`.' >&2; exit 1; }

protos: $(INSTALL_STAMP) ## Regenerate the gRPC stubs
	$(VENV_BIN)/python -m grpc_tools.protoc -Iprotos --python_out=$(STUB_DIRECTORY) --mypy_out=$(STUB_DIRECTORY) \
		--grpc_python_out=$(STUB_DIRECTORY) --mypy_grpc_out=$(STUB_DIRECTORY) protos/markprobe_api/v1/*.proto

up: ## Start Triton and both services with Docker Compose
	@sh deploy/stack.sh up

up-local: $(INSTALL_STAMP) ## Start Triton and both services as local processes
	@sh deploy/stack.sh up-local

down: ## Stop the stack that `up` or `up-local` started
	@sh deploy/stack.sh down

calibrate: $(INSTALL_STAMP) ## Measure statistical power and false positive rates
	$(VENV_BIN)/python -m benchmarks.calibrate

bench: $(INSTALL_STAMP) ## Run every benchmark
	set -e; for name in $(BENCHMARKS); do $(VENV_BIN)/python -m benchmarks.$$name; done

reproduce: $(INSTALL_STAMP) ## Reproduce the paper's tables and figures
	$(VENV_BIN)/python -m benchmarks.reproduce
