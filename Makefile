# Each target does its own set-up, with the first PYTHON that fits.
# `make serve ARGS="MODEL --workers 2"` passes flags on.
PYTHON ?= python3 python3.11 python3.12 python3.13
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable
LINKS := $(addprefix build/links/warmfleet/,cluster compat kernels router worker)
export PATH := $(PATH):$(CURDIR)/.venv/redis/bin

.PHONY: serve install test lint bench bench-drafts bench-disk host-time quantization-loss simulation chaos soak clients cluster-test mixture-test states-test determinism-test device-test gpu-check redis

serve: .venv/.serve
	-@scripts/install-redis
	-@$(BIN)/python scripts/prepare_gpu.py
	@exec $(BIN)/warmfleet serve $(ARGS)

install: .venv/.serve

test: .venv/.test .venv/.samples .venv/.oracles redis
	$(if $(ARGS),$(BIN)/pytest $(ARGS),scripts/run-tests)

lint: .venv/.test $(LINKS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p warmfleet -p benchmarks
	$(BIN)/python scripts/check_layers.py

bench: .venv/.test redis
	$(BIN)/python -m benchmarks.peers $(ARGS)

bench-drafts: .venv/.test redis
	$(BIN)/python -m benchmarks.drafts $(ARGS)

bench-disk: .venv/.test redis
	$(BIN)/python -m benchmarks.disk $(ARGS)

host-time: .venv/.test
	$(BIN)/python -m benchmarks.host_time $(ARGS)

quantization-loss: .venv/.test
	$(BIN)/python -m benchmarks.quantization_loss $(ARGS)

simulation: .venv/.test
	$(BIN)/python -m tests.simulation $(ARGS)

chaos: .venv/.test redis
	$(BIN)/python -m tests.hosts.chaos $(ARGS)

soak: .venv/.test redis
	$(BIN)/python -m tests.hosts.soak $(ARGS)

# The clients call their makers when they can, so they get a network with only loopback.
clients: .venv/.test .venv/.samples .venv/.clients redis
	$(BIN)/python -c 'from tests.conftest import download_model; download_model()'
	WARMFLEET_CLIENTS=1 HF_HUB_OFFLINE=1 unshare --map-root-user --net \
		sh -c 'ip link set lo up && exec "$$@"' - $(BIN)/pytest -s tests/clients $(ARGS)

cluster-test: .venv/.test
	$(BIN)/python -m tests.hosts.ray_up $(ARGS)

mixture-test: .venv/.test redis
	WARMFLEET_LONG=1 $(BIN)/pytest -s tests/live/test_trained_mixture.py $(ARGS)

states-test: .venv/.test redis
	WARMFLEET_LONG=1 $(BIN)/pytest tests/live/test_states.py $(ARGS)

determinism-test: .venv/.test redis
	WARMFLEET_LONG=1 $(BIN)/pytest -s tests/live/test_determinism.py $(ARGS)

device-test: .venv/.test
	DEVICE_SEEDS=$(or $(SEEDS),10) $(BIN)/pytest tests/gpu/test_device_traffic.py $(ARGS)

# Installs nothing: it uses .venv if there is one, and else the python3 on PATH.
gpu-check: $(LINKS)
	PYTHONPATH=build/links $(firstword $(wildcard $(BIN)/python) python3) -m benchmarks.gpu_check $(ARGS)

redis: $(BIN)/pip
	@scripts/install-redis

# A venv that failed halfway has a python, and no pip.
$(BIN)/pip:
	scripts/make-venv .venv $(PYTHON)

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/pip
	-@$(BIN)/python scripts/prepare_gpu.py --warn
	$(INSTALL) .
	@touch $@

.venv/.test: pyproject.toml constraints.txt | $(BIN)/pip
	-@$(BIN)/python scripts/prepare_gpu.py --warn
	$(INSTALL) '.[test,lint]'
	@touch $@ .venv/.serve

.venv/.samples: scripts/install-samples | $(BIN)/pip
	scripts/install-samples
	@touch $@

.venv/.oracles: scripts/install-oracles | $(BIN)/pip
	scripts/install-oracles
	@touch $@

.venv/.clients: tests/clients/install | $(BIN)/pip
	tests/clients/install
	@touch $@

# The source folders as the package `warmfleet`, for mypy and for running with no install.
$(LINKS):
	mkdir -p $(@D)
	ln -s ../../../$(@F) $@
