PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUNNABLE := $(VENV)/.runnable
READY := $(VENV)/.ready
TORCH_READY := $(VENV)/.torch-ready
# The tested release. Its CPU build will do: point pip at it to spare the download of CUDA.
TORCH ?= torch==2.13.0

.PHONY: demo test test-cluster test-llama-cpp test-parallel test-models test-tensorflow test-sanitized test-slow lint bench screenshots docs surface setup setup-tests clean

demo: $(RUNNABLE)
	$(BIN)/npudbg demo

test: $(TORCH_READY)
	$(BIN)/pytest -n auto --fail-on-skip -m "not slow"

test-slow: $(TORCH_READY)
	$(BIN)/pytest -n auto --fail-on-skip -m slow

# Jobs of several ranks: each kind of parallelism, and each bug between ranks.
test-parallel: $(TORCH_READY)
	$(BIN)/pytest -n auto tests/parallel

# These fetch public models by name.
test-models: $(TORCH_READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[models]'
	$(BIN)/pytest -s tests/downloads

# These start a Dask scheduler and two workers on the loopback address.
test-cluster: $(READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[cluster]'
	$(BIN)/pytest tests/on_dask

# TensorFlow gets an environment of its own, which finds npudbg and its dependencies after its own packages.
TENSORFLOW ?= build/tensorflow
test-tensorflow: $(READY)
	test -e $(TENSORFLOW) || $(BIN)/python -m venv $(TENSORFLOW)
	$(TENSORFLOW)/bin/python -m pip install --quiet --disable-pip-version-check tensorflow-cpu
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		>"$$($(TENSORFLOW)/bin/python -c 'import site; print(site.getsitepackages()[0])')/npudbg.pth"
	TENSORFLOW_PYTHON="$(abspath $(TENSORFLOW))/bin/python" $(BIN)/python -m pytest tests/tensorflow

# This fetches llama.cpp's sources, and builds its Ascend backend with CMake in the user's cache.
test-llama-cpp: $(READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check pyyaml tqdm
	$(BIN)/python tests/downloads/llama_cpp/run.py

# The fuzzers, on a second build of the core and the toolkit with AddressSanitizer and UBSan. It needs Linux and GCC.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=undefined
FUZZERS := $(addprefix tests/faults/test_,fuzz.py damage.py damaged_inputs.py jobs.py) tests/core \
	$(addprefix tests/formats/test_,untidy.py archives.py logs.py) tests/kernels/test_damaged_kernels.py \
	tests/frontends/native/test_calls.py tests/frontends/native/test_ranks.py
test-sanitized: $(READY)
	CFLAGS="-O1 -g $(SANITIZERS)" LDFLAGS="$(SANITIZERS)" $(BIN)/python setup.py --quiet build \
		--build-base build/sanitized --build-lib build/sanitized/lib
	LD_PRELOAD="$$(cc -print-file-name=libasan.so) $$(cc -print-file-name=libstdc++.so)" PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONPATH="$(abspath build/sanitized/lib)" \
		CC="cc -g $(SANITIZERS)" $(BIN)/pytest -n auto $(FUZZERS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest npudbg._core --ignore-unused-allowlist --allowlist tests/core/stubtest-allowlist.txt
	PATH="$(abspath $(BIN)):$$PATH" cython-lint core/*.pyx core/*.pxd
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python tests/bench/run.py

screenshots: $(READY)
	$(BIN)/python scripts/screenshots.py
	$(BIN)/python scripts/samples.py

docs: $(READY)
	$(BIN)/python scripts/reference.py

# Adds new commands, names, columns and JSON keys to the list of what must keep working. It never takes any away.
surface: $(TORCH_READY)
	$(BIN)/python tests/released/surface.py --add

setup: $(READY)

setup-tests: $(TORCH_READY)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "npudbg needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

BUILT_FROM := pyproject.toml setup.py $(wildcard core/*.pyx core/*.pxd)

# The demos need none of the tools for development, which take long to install.
$(RUNNABLE): $(BUILT_FROM) | $(BIN)/python
	@echo "Installing npudbg into $(VENV) and compiling its core. This takes a minute or two, once."
	$(BIN)/python -m pip install --disable-pip-version-check --no-compile --editable '.[onnx]'
	touch $@

$(READY): $(BUILT_FROM) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	$(BIN)/python -m compileall -q npudbg
	touch $(RUNNABLE) $@

$(TORCH_READY): $(READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check '$(TORCH)'
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info npudbg/_core/*.so
