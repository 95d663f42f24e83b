# Everything here needs only Python 3.11+, make and a C++ compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PYTHONPATH := $(CURDIR)

# Where there is a GPU: JAX's CUDA plugin, and the kernels' compiler. torch 2.13 is built for CUDA 13.
GPU_PACKAGES := $(shell nvidia-smi -L >/dev/null 2>&1 \
	&& echo "'jax[cuda13]==0.10.2' 'cuda-bindings>=13,<14' 'nvidia-cuda-nvrtc==13.0.*'")
CXX_SOURCES = $(shell find benchmarks common_ffi cpu_ffi cuda_ffi tests -name '*.cc' -o -name '*.h' -o -name '*.cuh')
TORCH_TESTS := $(addprefix tests/,bridge compat compiled per_sample proofs engine frameworks)
JAX_TESTS := tests $(addprefix --ignore=,$(TORCH_TESTS) tests/project tests/stored)
NEWEST_TESTS := $(addprefix tests/,compat compiled per_sample proofs stored project/test_demo.py) \
	$(patsubst %,tests/bridge/test_%.py,attention models modules recomputation routes transforms) \
	$(patsubst %,tests/engine/test_%.py,budget checkpoints engine loss_scaling) \
	tests/frameworks/test_trainer.py tests/clipping/test_calls.py tests/dp/test_steps.py \
	$(patsubst %,tests/attention/test_%.py,dropout vmap)
QUICK_TESTS := tests/attention/test_dropout.py tests/bridge/test_attention.py \
	tests/bridge/test_models.py tests/clipping/test_calls.py tests/cuda/test_emulated_wgmma.py \
	$(addprefix tests/per_sample/test_,$(addsuffix .py,layers loop bound checkpointing factored_grads)) \
	$(addprefix tests/engine/test_,$(addsuffix .py,engine misuse groups clipping_rules)) \
	tests/frameworks/test_sft.py

# $(call compile,python,build folder,install prefix,options)
compile = cmake -B $(2) -DPython_EXECUTABLE=$(1) --log-level=WARNING $(4) \
	&& cmake --build $(2) --parallel 4 \
	&& cmake --install $(2) --prefix $(3) >/dev/null

# $(call fetch_cuda_plugin,python): JAX's CUDA plugin, for the one test that puts it on its path.
fetch_cuda_plugin = version=$$($(1) -c 'import jaxlib.version as v; print(v.__version__)') \
	&& { [ "$$(uname)" != Linux ] || [ -d build/cuda-plugin/$$version ] \
	|| $(1) -m pip install --quiet --no-deps --target build/cuda-plugin/$$version \
		jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version; }

.PHONY: build libraries cuda-plugin demo docs test test-all test-quick lint format
.PHONY: bench bench-bridge bench-clipping
.PHONY: sanitize test-proofs test-transformers gpu-check clean
.PHONY: newest-wheel test-newest test-newest-jax test-oldest-torch

$(VENV)/demo-ready: requirements-demo.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-demo.txt $(GPU_PACKAGES)
	touch $@

$(VENV)/ready: requirements-dev.txt requirements-tests.txt $(VENV)/demo-ready
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt $(GPU_PACKAGES)
	$(BIN)/python -m pip install --quiet --no-deps nvidia-cutlass==4.2.0.0  # For CuTe's headers.
	touch $@

# The libraries go to jaxattn/_lib, so the package runs from the checkout.
libraries: $(VENV)/demo-ready
	export PATH="$(BIN):$$PATH" && $(call compile,"$(BIN)/python",build/native,.,-G Ninja $(CMAKE_ARGS))

build: $(VENV)/ready libraries

demo: libraries
	$(BIN)/python examples/vit_demo.py $(if $(IMAGES),--images "$(IMAGES)") $(ARGS)

docs: $(VENV)/ready
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env docs build/site

cuda-plugin: $(VENV)/ready
	$(call fetch_cuda_plugin,$(BIN)/python)

test: build cuda-plugin
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-all: override ARGS += --exhaustive
test-all: test

test-quick: build
	$(BIN)/python -m pytest -n 2 --dist worksteal $(QUICK_TESTS) $(ARGS)

# Every case that proves the table of calls that may run under vmap. SEED draws other programs.
SEED ?= 0
test-proofs: build
	$(BIN)/python -m pytest -n auto --dist worksteal tests/proofs --exhaustive --seed $(SEED) $(ARGS)

# A tiny model of every type in transformers. One process, because the last test counts the others.
test-transformers: build
	JAXATTN_TEST_EVERY_MODEL=1 $(BIN)/python -m pytest -rfs tests/bridge/test_every_model.py $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/ready
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CXX_SOURCES)

bench: build
	$(BIN)/python benchmarks/attention.py $(ARGS)

bench-bridge: build
	$(BIN)/python benchmarks/bridge.py $(ARGS)

bench-clipping: build
	$(BIN)/python benchmarks/clipping.py $(ARGS)
	$(BIN)/python benchmarks/clipping_jax.py

# The kernels, handlers and emulator under AddressSanitizer and UBSan, in a copy of the package.
# Python and XLA never free everything, so leaks are not checked. Two long emulations are left out,
# and so are the tests that build programs of their own.
sanitize: $(VENV)/ready
	rm -rf build/sanitized && mkdir -p build/sanitized
	cp -R jaxattn tests pyproject.toml build/sanitized
	export PATH="$(BIN):$$PATH" && $(call compile,"$(BIN)/python",build/sanitize,build/sanitized,-G Ninja -DJAXATTN_SANITIZE=ON --fresh)
	cd build/sanitized && PYTHONPATH=. ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest -n auto --capture=sys -k "not xla and not 65535 and not hidden_tiles" \
		tests/attention/test_conformance.py tests/attention/test_properties.py tests/native \
		--ignore=tests/native/test_vector_widths.py $(ARGS)

# The newest torch and jax, with a wheel that is built from the sdist and installed beside them.
# The variable selects 3.12 where pyenv provides it, and has no effect elsewhere.
NEWEST_PYTHON ?= PYENV_VERSION=3.12 python3.12
NEWEST_VENV ?= build/newest-venv
NEWEST := $(abspath $(NEWEST_VENV))/bin/python

$(NEWEST_VENV)/ready: requirements-newest.txt requirements-tests.txt
	$(NEWEST_PYTHON) -m venv --clear $(NEWEST_VENV)
	$(NEWEST) -m pip install --quiet -r requirements-newest.txt
	$(NEWEST) -m pip install --quiet --no-deps nvidia-cutlass==4.2.0.0
	touch $@

# The tests run in a copy of the checkout that lacks the two packages, so that they and their
# subprocesses can import only the wheel's.
newest-wheel test-newest test-newest-jax: export PYTHONPATH :=
newest-wheel: $(NEWEST_VENV)/ready
	rm -rf build/newest && mkdir -p build/newest/build build/cuda-plugin
	cp -R benchmarks common_ffi cpu_ffi cuda_ffi docs examples tests README.md pyproject.toml build/newest
	ln -s ../../cuda-plugin build/newest/build/cuda-plugin
	cd build/newest && $(NEWEST) -m build --outdir dist "$(CURDIR)" >build.log || { cat build.log; false; }
	$(NEWEST) -m pip install --quiet --force-reinstall --no-deps build/newest/dist/*.whl

test-newest: newest-wheel
	cd build/newest && $(NEWEST) -m pytest -n auto --maxprocesses 8 --dist worksteal \
		$(NEWEST_TESTS) $(ARGS)

# The plugin can be published later than its jax. The one test that needs it is then skipped.
test-newest-jax: newest-wheel
	-$(call fetch_cuda_plugin,$(NEWEST))
	cd build/newest && $(NEWEST) -m pytest -n auto --dist worksteal $(JAX_TESTS) $(ARGS)

# The torch tests on the oldest torch that pyproject.toml declares.
OLDEST_TORCH = $(shell sed -n 's/^torch = \["torch>=\([0-9.]*\)"\]$$/\1/p' pyproject.toml)
test-oldest-torch: build
	$(PYTHON) -m venv .venv-oldest
	sed 's/^torch==.*/torch==$(OLDEST_TORCH)/' requirements-demo.txt > .venv-oldest/requirements-demo.txt
	cp requirements-dev.txt requirements-tests.txt .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet -r .venv-oldest/requirements-dev.txt
	.venv-oldest/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(TORCH_TESTS) $(ARGS)

# For a machine with a GPU and no network: it uses the Python that is there and installs nothing.
REPORT ?= build/gpu-report.md
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py --report "$(REPORT)" $(ARGS)

clean:
	rm -rf build dist jaxattn/_lib
