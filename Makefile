PYTHON ?= python3
BIN := .venv/bin
FOLDERS := bench client cluster examples kernels protos router workers
CXX_SOURCES := $(shell find $(FOLDERS) -name '*.cpp' -o -name '*.h')
LINKS := build/links

.PHONY: demo test check format protos links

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
