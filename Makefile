PYTHON ?= python3
BIN := .venv/bin
FOLDERS := bench client cluster common examples kernels protos router workers
CXX_SOURCES := $(shell find $(FOLDERS) -name '*.cpp' -o -name '*.h')
LINKS := build/links
CUDA_ENV := build/cuda
LOWEST_ENV := build/lowest
# Between them, these use each dependency: models, grammars, both APIs, the ledger and Ray.
LOWEST_TESTS := tests/protos tests/common tests/workers/models/test_models.py \
	tests/workers/engine/test_tokens.py tests/workers/engine/grammar/test_grammar.py \
	tests/router/api/test_grpc.py tests/router/api/test_http_chat.py \
	tests/router/accounts/test_ledger.py tests/cluster/test_environment.py

.PHONY: demo test test-lowest check check-cuda format protos links

demo: .venv/installed
	$(BIN)/volery demo

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# Runs a part of the tests on the lowest version of each dependency, torch and Triton apart.
test-lowest: $(LOWEST_ENV)/installed
	$(LOWEST_ENV)/bin/pytest $(LOWEST_TESTS) $(ARGS)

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

$(LOWEST_ENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(LOWEST_ENV)
	$(PYTHON) tests/lowest_versions.py > $(LOWEST_ENV)/lowest.txt
	$(LOWEST_ENV)/bin/pip install --constraint constraints.txt --requirement $(LOWEST_ENV)/lowest.txt \
		--editable . hypothesis jsonschema openai pytest pytest-timeout trustme
	@touch $@

$(CUDA_ENV)/installed: tests/cuda/requirements.txt
	$(PYTHON) -m venv $(CUDA_ENV)
	$(CUDA_ENV)/bin/pip install --requirement $<
	@touch $@
