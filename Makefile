PYTHON ?= python3
GPU_EXTRA ?= cuda13
# Passed on to pytest or the benchmark, as in: make bench ARGS="loss --repeats 9"
ARGS ?=

# Installs are editable, so only these call for another one.
CORE := pyproject.toml CMakeLists.txt xentcli/backends/schema.py xentcli/backends/generate.py \
	$(shell find xentcli/backends -path '*/device' -prune -o -name '*.h' -print -o -name '*.cpp' -print)
GPU_VENV := .venv-$(GPU_EXTRA)
TEST_EXTRAS := onednn,sycl,dask,hdf5,s3,plot
GPU_TEST_EXTRAS := $(GPU_EXTRA),hdf5,plot
BENCHMARKS := bench-speed bench-accuracy bench-conditions bench-gil bench-scale bench-costs bench-journal bench-kills

.PHONY: demo test test-cuda test-peers test-oldest lint bench $(BENCHMARKS) gpu clean

demo: .venv/demo.stamp
	OUT_DIR="$(CURDIR)/out" .venv/bin/xent run configs/demo.toml --overwrite

test: .venv/test.stamp
	.venv/bin/pytest -n 2 $(ARGS)

# On a GPU where there is one, and else on the emulator. CUDA=gpu or CUDA=emulator chooses.
CUDA ?= $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo gpu || echo emulator)
CUDA_STAMP_gpu := $(GPU_VENV)/gpu.stamp
CUDA_STAMP_emulator := .venv/emulator.stamp

test-cuda: $(CUDA_STAMP_$(CUDA))
	$(<D)/bin/pytest -n 2 --cuda $(CUDA) $(ARGS)

# Beside PyTorch, JAX and transformers. It downloads a few small models.
test-peers: .venv-peers/peers.stamp
	.venv-peers/bin/pytest -n 2 tests/peers $(ARGS)

# On the oldest version of each dependency that pyproject.toml allows.
test-oldest: .venv-oldest/oldest.stamp
	.venv-oldest/bin/pytest -n 2 $(ARGS)

lint: .venv/lint.stamp
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy -p xentcli

bench: bench-speed

$(BENCHMARKS): bench-%: .venv-bench/bench.stamp
	@.venv-bench/bin/python benchmarks $* $(ARGS)

gpu: $(GPU_VENV)/gpu.stamp
	$(GPU_VENV)/bin/python benchmarks gpu $(ARGS)

clean:
	rm -rf .venv .venv-* build dist out

# Dependency groups need a newer pip than Python 3.11 comes with.
%/pip.stamp:
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet 'pip>=25.1'
	touch $@

define install
$(@D)/bin/python -m pip install --quiet $(1)
touch $@
endef

.venv/demo.stamp: .venv/pip.stamp $(CORE)
	$(call install,--editable .)

.venv/test.stamp: .venv/pip.stamp $(CORE)
	$(call install,--editable '.[$(TEST_EXTRAS)]' --group test --group nvrtc)

.venv/emulator.stamp: .venv/test.stamp
	$(call install,--group emulator)

.venv-peers/peers.stamp: .venv-peers/pip.stamp $(CORE)
	$(call install,--editable '.[$(TEST_EXTRAS)]' --group peers)

# With uv, because pip searches for many minutes for test packages that agree with the old versions.
.venv-oldest/oldest.stamp: .venv-oldest/pip.stamp $(CORE) .ci/oldest.py
	$(@D)/bin/python .ci/oldest.py > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet uv
	$(@D)/bin/python -m uv pip install --quiet --constraint $(@D)/constraints.txt \
		--editable '.[$(TEST_EXTRAS)]' --group test --group nvrtc
	touch $@

# What mypy finds depends on the packages that it can see.
.venv/lint.stamp: .venv/test.stamp
	$(call install,--group lint)

.venv-bench/bench.stamp: .venv-bench/pip.stamp $(CORE)
	$(call install,--editable . --group bench)

# An environment of its own, because two builds of CuPy cannot share one.
$(GPU_VENV)/gpu.stamp: $(GPU_VENV)/pip.stamp $(CORE)
	$(call install,--editable '.[$(GPU_TEST_EXTRAS)]' --group test)
