PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
STUBS := mpc_service/contract/wire/stubs
STUBS_OUT ?= .

# A file's tests share its fixtures. Three workers keep two cores busy, since nodes spend time waiting for each other.
BY_FILE := -n 3 --dist loadfile --no-loadscope-reorder

# The tests become the router of a network namespace that ends with them.
ROUTER := MPC_TEST_ROUTER=1 unshare --map-root-user --net --mount

# Collecting all tests imports every oracle, which takes a quarter of a minute in each process.
files_marked = $(shell grep -rlw 'mark.$(1)' tests --include='test_*.py')

# A few tests of the code that leans most on libraries. They and the demo run under other versions of those.
LIBRARY_TESTS := \
	tests/unit/test_formats.py \
	tests/unit/test_reading.py::test_every_way_of_saving_gives_the_same_cells \
	tests/unit/test_jobs.py::test_yaml_means_what_it_says_however_it_was_saved \
	tests/unit/test_postgresql.py::test_the_urls_own_options_and_timeouts_are_kept \
	tests/unit/test_ring.py \
	tests/system/test_client.py::test_a_model_behaves_as_scikit_learns_do \
	tests/system/test_encoders.py::test_the_exported_model_predicts_from_raw_text_as_the_nodes_do

.PHONY: demo test test-slow test-data test-hosts test-containers test-versions test-newest test-lowest chaos mutations lint docs wheels bench bench-jobs bench-steps bench-scaling bench-models bench-load bench-tables bench-topologies bench-language bench-linkage bench-scoring bench-workers stubs check-stubs lock lock-conda

demo: .venv/ready
	@$(BIN)/mpc-service demo

test: .venv/ready
	$(BIN)/pytest $(BY_FILE) -m "not (slow or data or hosts or chaos or containers)"

test-slow: .venv/ready
	$(BIN)/pytest $(BY_FILE) -m slow

test-data: .venv/ready
	$(BIN)/pytest -n 2 -m data

test-hosts: .venv/ready
	$(ROUTER) $(BIN)/pytest -n 2 --dist loadfile -m hosts $(call files_marked,hosts)

test-containers: .venv/ready
	$(BIN)/pytest -s -m containers $(call files_marked,containers)

test-versions: test-newest test-lowest

test-newest test-lowest: test-%: .venv/ready
	tests/other_versions.sh $* $(LIBRARY_TESTS)

# A case spends most of its time waiting for a fault to end, so it takes many workers to keep two cores busy.
chaos: .venv/ready
	$(ROUTER) $(BIN)/pytest -v -n 8 --maxschedchunk 1 -m chaos $(call files_marked,chaos)

mutations: .venv/ready
	$(BIN)/python tests/mutations.py $(FAULTS)

lint: .venv/ready check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/python -m mkdocs build --strict

wheels: .venv/ready
	$(BIN)/uv build -q --wheel --out-dir dist .
	$(BIN)/uv build -q --wheel --out-dir dist client-wheel
	@ls dist/*.whl

bench: bench-steps bench-scaling bench-models

bench-jobs: .venv/ready .baseline/.venv/ready
	$(BIN)/python benchmarks/whole_jobs.py $(MPC_TEST_DATA) --baseline-python .baseline/.venv/bin/python $(BENCH_FLAGS)

bench-steps: .venv/ready .venv-spu/ready
	$(BIN)/python benchmarks/steps.py --spu-python .venv-spu/bin/python $(BENCH_FLAGS)

bench-scaling: .venv/ready
	$(BIN)/python benchmarks/scaling.py

bench-models: .venv/ready
	$(BIN)/python benchmarks/models.py $(BENCH_FLAGS)

bench-load: .venv/ready
	$(BIN)/python benchmarks/load.py $(BENCH_FLAGS)

bench-tables: .venv/ready
	$(BIN)/python benchmarks/tables.py $(BENCH_FLAGS)

bench-topologies: .venv/ready
	$(BIN)/python benchmarks/topologies.py $(BENCH_FLAGS)

bench-language: .venv/ready
	$(BIN)/python benchmarks/language.py $(MPC_TEST_DATA) $(BENCH_FLAGS)

bench-linkage: .venv/ready .venv-splink/ready
	$(BIN)/python benchmarks/linkage.py --splink-python .venv-splink/bin/python $(BENCH_FLAGS)

bench-workers: .venv/ready
	$(BIN)/python benchmarks/workers.py $(BENCH_FLAGS)

bench-scoring: .venv/ready
	$(BIN)/python benchmarks/scoring.py $(BENCH_FLAGS)

stubs: .venv/ready
	PATH="$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -I$(STUBS)=protos protos/*.proto \
		--python_out=$(STUBS_OUT) --grpc_python_out=$(STUBS_OUT) --mypy_out=quiet:$(STUBS_OUT) --mypy_grpc_out=quiet:$(STUBS_OUT)

check-stubs: .venv/ready
	out=$$(mktemp -d) && trap 'rm -r "$$out"' EXIT && $(MAKE) -s stubs STUBS_OUT="$$out" && \
		diff -r -x __init__.py -x __pycache__ "$$out/$(STUBS)" $(STUBS)

lock: .venv/ready
	$(BIN)/uv pip compile -q --universal --python-version 3.11 --all-extras --no-header --no-annotate pyproject.toml -o requirements.lock

lock-conda: .venv/ready
	$(BIN)/python docker/conda_environment.py --lock

.venv/ready: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=/path/to/python3.11")'
	@echo "Setting up .venv; torch makes the first download large." >&2
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install -q -c requirements.lock uv
	@$(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode -r requirements.lock -e .
	@touch $@

# The release that `bench-jobs` compares with.
.baseline/.venv/ready:
	@mkdir -p .baseline
	@git archive 0e0a2c4 | tar -x -C .baseline
	@$(MAKE) -C .baseline PYTHON=$(PYTHON) .venv/ready

.venv-spu/ready .venv-splink/ready: .venv-%/ready: benchmarks/%.lock .venv/ready
	@$(PYTHON) -m venv $(@D)
	@$(BIN)/uv pip install -q --python $(@D)/bin/python -r $<
	@touch $@
