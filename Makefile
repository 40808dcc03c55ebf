# Written for GNU make 3.81, which macOS ships.
VENV ?= .venv
BIN := $(VENV)/bin
DIR := machine-report-$(shell date +%Y%m%d-%H%M%S)
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)

.PHONY: bench report test lint test-peer test-arm bench-suite soak reports bench-simulated report-simulated metal-counts oracles drafter-oracles vision-oracles llama-cpp-source

bench: $(VENV)/with-plots $(addprefix $(VENV)/with-,$(EXTRA))
	$(BIN)/python -m kopitiam_mlx.bench $(ARGS)

# llama.cpp is compiled for this machine. If that fails, the report is made without it.
report: $(VENV)/with-llm $(VENV)/with-plots
	-$(MAKE) $(VENV)/with-llama-cpp
	$(BIN)/python -m kopitiam_mlx report $(DIR) $(ARGS)

test: $(VENV)/with-dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Compiles llama.cpp, installs torch, and downloads llama.cpp's test vocabularies, SmolLM2-135M and SmolVLM-256M.
test-peer: llama-cpp-source $(VENV)/with-llama-cpp $(VENV)/with-oracles
	$(BIN)/pytest -q -m peer $(ARGS)

# Remakes tests/data/oracle with transformers and llama.cpp's converter. Installs torch.
oracles: llama-cpp-source $(VENV)/with-oracles $(VENV)/with-llama-cpp
	$(BIN)/python -m tests.helpers.remake_oracle $(ARGS)

# The same for tests/data/drafters, whose logits are llama.cpp's.
drafter-oracles: llama-cpp-source $(VENV)/with-oracles $(VENV)/with-llama-cpp
	$(BIN)/python -m tests.helpers.remake_drafters
	$(BIN)/python -m tests.helpers.llama_drafters

# The same for tests/data/vision.
vision-oracles: llama-cpp-source $(VENV)/with-oracles
	$(BIN)/python -m tests.helpers.remake_vision_oracle $(ARGS)

llama-cpp-source: $(VENV)/with-dev
	ls .cache/llama_cpp_python-*.tar.gz 2>/dev/null || \
		$(BIN)/pip download -q --no-deps --no-binary llama-cpp-python -d .cache llama-cpp-python

# On x86-64 Linux. Needs Debian's qemu-user and libc6-arm64-cross.
test-arm: $(VENV)/with-dev
	$(BIN)/pytest -q -n auto -m arm $(ARGS)

bench-suite: $(VENV)/with-dev $(VENV)/with-llama-cpp
	$(BIN)/pytest -q bench --benchmark-columns=median,iqr,rounds $(ARGS)

soak: $(VENV)/with-dev
	$(BIN)/python -m bench.soak $(ARGS)

reports: .cache/llama-cpp-avx2 $(VENV)/with-llama-cpp $(VENV)/with-oracles
	$(BIN)/python -m bench.regenerate $(ARGS)

.cache/llama-cpp-avx2: | llama-cpp-source
	CMAKE_ARGS="-DLLAVA_BUILD=OFF -DGGML_NATIVE=OFF -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_BMI2=ON" \
		$(BIN)/pip install -q --no-deps --no-cache-dir --target $@ .cache/llama_cpp_python-*.tar.gz

# These are for Linux, and use the simulator.
bench-simulated: $(VENV)/with-dev
	$(BIN)/python -m bench.simulated_mac bench --shape 256x512 --budget 0.1 --no-rotate $(ARGS)

report-simulated: $(VENV)/with-dev
	$(BIN)/python -m bench.simulated_mac report $(DIR) $(ARGS)

metal-counts: $(VENV)/with-dev
	$(BIN)/python -m bench.metal_counts

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed: install one, or run make PYTHON=/path/to/python" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
