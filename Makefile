# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
# `make bench BENCH="calls tuning"` runs only those.
BENCH ?= calls fortran kinds checking tuning spaces matmul serving databases foreign search sizes selection \
	triton_launch triton_tuning opencl conv training_step fleet report

# `make gpu-check OUT=logs PARTS="matmul faults"` runs only those, and writes to that folder.
OUT ?= build/gpu-check
PARTS ?=
# The tests also run with these releases, each in a folder of .venv. They are those that PyTorch 2.8 and
# 2.11 bring, the newest Triton, and two libraries of Triton kernels.
OTHERS := triton-3.4 triton-3.6 triton-3.9 nvrtc-12.8 nvrtc-13.0 fla liger
triton-3.4 := 'triton==3.4.0; python_version < "3.14"'
triton-3.6 := 'triton==3.6.0; python_version < "3.15"'
triton-3.9 := triton==3.9.0
nvrtc-12.8 := nvidia-cuda-nvrtc-cu12==12.8.93 nvidia-cuda-runtime-cu12==12.8.90
nvrtc-13.0 := nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96
fla := fla-core==0.6.2 einops==0.8.2
liger := liger-kernel==0.8.7

.PHONY: demo test lint bench soak gpu-check bytecode others

demo: bytecode
	$(BIN)/python -m tunewell demo

# Files start in their own order, which puts the longest, tests/autotune, first.
# The few tests that depend on real time run last, with nothing beside them.
test: .venv/dev others bytecode
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder \
		-m "not real_time"
	$(BIN)/python -m pytest -m real_time

lint: .venv/dev
	$(BIN)/python -m ruff check
	$(BIN)/python -m ruff format --check
	$(BIN)/python -m mypy
	$(BIN)/lint-imports

bench: .venv/bench bytecode
	@for name in $(BENCH); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py || exit; done

soak: bytecode
	$(BIN)/python tests/soak/run.py

# It installs nothing and needs no network: it uses the PyTorch, Triton and pytest that $(PYTHON) has.
gpu-check:
	@$(PYTHON) tests/gpu/check.py "$(OUT)" $(PARTS)

# As an installed package has it, even where PYTHONDONTWRITEBYTECODE is set.
bytecode: .venv/package
	@$(BIN)/python -m compileall -q src benchmarks

.venv/package: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/dev: .venv/package requirements-dev.txt
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@

others: $(OTHERS:%=.venv/%)

$(OTHERS:%=.venv/%): .venv/%: | .venv/package
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --upgrade --target $@ $($*)
	mkdir -p $@

.venv/bench: .venv/dev requirements-bench.txt
	$(BIN)/python -m pip install --quiet --requirement requirements-bench.txt
	touch $@
