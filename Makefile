# Each target sets up all that it needs. `make PYTHON=python3.12 ...` picks the interpreter.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
LOCK := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
# Most tests wait on processes, so more files than cores run at once.
JOBS ?= 3
BASELINE := protos/baseline.binpb

export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/kubernetes/bin

.PHONY: help demo test test-infra kubernetes promtool simulate chaos bench lint protos lock redis chromium
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s%s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.roost redis ## Take a short tour on a throw-away cluster
	@$(BIN)/roost demo

test: $(VENV)/.dev redis chromium ## Run the tests; ARGS="-k up" goes to pytest
	$(BIN)/python -m compileall -q shared services
	$(BIN)/pytest -rfEs -n $(JOBS) --dist loadfile $(ARGS)

test-infra: $(VENV)/.dev redis ## Test compose, Docker, Kubernetes, EC2 and the alerts; it says what it skips
	$(BIN)/python -m compileall -q shared services
	$(BIN)/pytest -rs tests/infra $(ARGS)

kubernetes: ## Install etcd, Kubernetes and Helm for test-infra, from conda-forge (700 MB)
	@sh scripts/install-kubernetes.sh

promtool: $(VENV)/.roost ## Install promtool for test-infra, from Debian's package
	@sh scripts/install-promtool.sh

simulate: $(VENV)/.dev ## Run 10,000 seeds of the simulator; ARGS="--seed 7" repeats one
	$(BIN)/python -m tests.simulator --seeds 10000 --jobs 2 $(ARGS)

chaos: $(VENV)/.dev redis ## Put a real cluster through 200 faults
	$(BIN)/python -m compileall -q shared services
	$(BIN)/python -m tests.chaos $(ARGS)

bench: $(VENV)/.dev redis chromium ## Measure the planner, and calls, objects, faults, history and the dashboard on a real cluster
	$(BIN)/python -m compileall -q shared services
	$(BIN)/python -m tests.bench.planner
	$(BIN)/python tests/bench/calls.py
	$(BIN)/python tests/bench/objects.py
	$(BIN)/python tests/bench/serve_http.py
	$(BIN)/python -m tests.bench.faults
	$(BIN)/python -m tests.bench.history
	$(BIN)/python -m tests.bench.dashboard

lint: $(VENV)/.dev ## Check style, types, imports, protos and generated code
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf breaking --against $(BASELINE)
	$(BIN)/python scripts/generate.py --check

# The baseline moves only by compatible steps. For a break that you mean, delete it first.
protos: $(VENV)/.dev ## Generate Python code from protos/, and move their baseline forward
	[ ! -f $(BASELINE) ] || $(BIN)/buf breaking --against $(BASELINE)
	$(BIN)/buf build --exclude-source-info -o $(BASELINE)
	$(BIN)/python scripts/generate.py

lock: $(VENV)/.dev ## Pin the dependencies in pyproject.toml; ARGS=--upgrade moves the pins
	$(LOCK) $(ARGS) pyproject.toml -o requirements.lock
	$(LOCK) $(ARGS) pyproject.toml --extra dev -c requirements.lock -o requirements-dev.lock

redis: $(VENV)/.roost
	@sh scripts/install-redis.sh

chromium: $(VENV)/.dev
	@sh scripts/install-chromium.sh

$(BIN)/pip:
	@$(PYTHON) scripts/make_venv.py $(VENV)

$(VENV)/.roost: requirements.lock pyproject.toml | $(BIN)/pip
	@echo "Installing Roost into $(VENV)"
	@$(PIP) -r requirements.lock -e .
	@$(BIN)/python -m compileall -q shared services
	@touch $@

$(VENV)/.dev: requirements-dev.lock $(VENV)/.roost
	@echo "Installing the development tools into $(VENV)"
	@$(PIP) -r requirements-dev.lock
	@touch $@
