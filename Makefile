PYTHON ?= python3
BIN := .venv/bin
FOLDERS := bench client cluster examples kernels protos router workers
CXX_SOURCES := $(shell find $(FOLDERS) -name '*.cpp' -o -name '*.h')
LINKS := build/links
CUDA_ENV := build/cuda

.PHONY: demo test check check-cuda format protos links

demo: .venv/installed
	$(BIN)/volery demo

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

check: .venv/installed links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	cd $(LINKS) && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p volery
	cd $(LINKS) && ../../$(BIN)/lint-imports --no-logo ../../pyproject.toml

# Builds every pipeline graph and every Triton kernel for a GPU. It needs Linux, and no GPU.
check-cuda: $(CUDA_ENV)/installed links
	PYTHONPATH=$(LINKS):tests $(CUDA_ENV)/bin/python tests/cuda/check.py

format: .venv/installed
	$(BIN)/clang-format -i $(CXX_SOURCES)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

# Regenerates the gRPC stubs from protos/*.proto.
protos: .venv/installed links
	$(BIN)/python -m grpc_tools.protoc -I $(LINKS) --python_out=$(LINKS) --pyi_out=$(LINKS) \
		--grpc_python_out=$(LINKS) volery/protos/volery.proto volery/protos/admin.proto

# The folders as one `volery` package, for tools that do not follow pyproject.toml's mapping,
# and for running without an install: PYTHONPATH=build/links.
links:
	@mkdir -p $(LINKS)/volery
	@for folder in $(FOLDERS); do ln -sfn ../../../$$folder $(LINKS)/volery/$$folder; done

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@

$(CUDA_ENV)/installed: tests/cuda/requirements.txt
	$(PYTHON) -m venv $(CUDA_ENV)
	$(CUDA_ENV)/bin/pip install --requirement $<
	@touch $@
