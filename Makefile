# Each target sets up all that it needs. `make PYTHON=python3.12 ...` picks the interpreter.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Ray's wheel is installed only here, with Roost beside it, for test-libraries and for bench.
LIBRARIES := .tools/libraries
IN_LIBRARIES := PATH="$(CURDIR)/$(LIBRARIES)/bin:$$PATH"
# It is in no lock, as what it needs differs between its builds for CPUs and for GPUs.
TORCH := torch==2.13.0
# The other releases of Ray that are supported, for the scan of private names.
OTHER_WHEELS := 2.59 2.61
INSTALL := -m pip install --quiet --disable-pip-version-check
LOCK := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
# Most tests wait on processes, so more files than cores run at once.
JOBS ?= 3
# These follow a user through whole clusters and many commands, or a browser. The longest are first.
E2E := $(wildcard tests/docs/test_*_pages.py) tests/browser tests/serve/test_rayservice.py tests/bench
E2E += $(patsubst %,tests/integration/commands/test_%.py,up_and_down run_and_demo kuberay wheel)
# Files start in order, so the short ones in tests/unit fill the end. xdist would put those with the
# fewest tests last, which are the slowest.
IN_ORDER := -n $(JOBS) --dist loadfile --no-loadscope-reorder
INFRA ?= tests/infra
# The newest Python on conda-forge. A PYTHON that is named takes its place in test-newest.
NEWEST := 3.15
NEWEST_PYTHON := $(if $(filter file,$(origin PYTHON)),,$(PYTHON))
# Besides a tour, these have the calls to the libraries of the buckets and of the providers.
VERSIONS := tests/versions tests/unit/sdk/test_buckets.py tests/infra/gce/test_provider.py
VERSIONS += $(patsubst %,tests/unit/autoscaler/providers/test_%.py,docker kubernetes_api ec2_request)
# This has those to the libraries of TLS, and to a private method of redis-py's.
VERSIONS += tests/integration/control_plane/test_introduction.py
BASELINE := protos/baseline.binpb

export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: help demo test test-e2e test-recovery test-libraries test-infra promtool simulate
.PHONY: test-versions test-lowest test-newest
.PHONY: simulate-raylet chaos bench bench-scale bench-parts lint protos lock redis chromium
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-17s%s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.roost redis ## Take a short tour on a throw-away cluster
	@$(BIN)/roost demo

test: $(VENV)/.dev redis ## Run the tests; ARGS="-k up" goes to pytest
	$(BIN)/python -m compileall -q shared services
	$(BIN)/pytest -rfEs $(IN_ORDER) $(E2E:%=--ignore=%) $(ARGS)

test-e2e: $(VENV)/.dev redis chromium ## Test the manual's examples, the page and whole commands
	$(BIN)/python -m compileall -q shared services
	$(BIN)/pytest -rfEs $(IN_ORDER) $(E2E) $(ARGS)

test-recovery: $(VENV)/.dev redis ## Test crashes and outages, which wait out real timeouts
	$(BIN)/python -m compileall -q shared services
	$(BIN)/pytest -rfEs -n $(JOBS) --dist loadfile tests/recovery tests/chaos $(ARGS)

test-libraries: $(LIBRARIES)/.ray $(OTHER_WHEELS:%=$(LIBRARIES)/wheels/%) ## Test Ray's libraries on Roost
	$(LIBRARIES)/bin/python -m compileall -q shared services
	$(IN_LIBRARIES) pytest -rfEs -n 2 --timeout 400 tests/libraries $(ARGS)

test-infra: $(VENV)/.dev redis ## Test compose, Docker, Kubernetes, the clouds and the alerts; it says what it skips
	$(BIN)/python -m compileall -q shared services
	$(BIN)/pytest -rfEs $(INFRA) $(ARGS)

test-versions: test-lowest test-newest ## Test the lowest dependencies, and the newest Python

test-lowest test-newest: test-%: $(VENV)/.roost redis
	NEWEST=$(NEWEST) NEWEST_PYTHON="$(NEWEST_PYTHON)" sh scripts/install-versions.sh $*
	.tools/$*/bin/python -m compileall -q shared services
	PATH="$(CURDIR)/.tools/$*/bin:$$PATH" .tools/$*/bin/pytest -rfEs $(IN_ORDER) $(VERSIONS) $(ARGS)

promtool: $(VENV)/.roost ## Install promtool for test-infra, from Debian's package
	@sh scripts/install-promtool.sh

simulate: $(VENV)/.dev ## Run 10,000 seeds of the core's simulator; ARGS="--seed 7" repeats one
	$(BIN)/python -m tests.simulator --seeds 10000 --jobs 2 $(ARGS)

simulate-raylet: $(VENV)/.dev ## Run 10,000 seeds of the raylet's simulator; it takes the same ARGS
	$(BIN)/python -m tests.raylet_simulator --seeds 10000 --jobs 2 $(ARGS)

chaos: $(VENV)/.dev redis ## Put a real cluster through 1,000 faults
	$(BIN)/python -m compileall -q shared services
	$(BIN)/python -m tests.chaos $(ARGS)

bench: $(LIBRARIES)/.ray ## Measure Roost and Ray side by side; ARGS=--help shows the options
	@$(LIBRARIES)/bin/python -m compileall -q shared services
	@$(IN_LIBRARIES) python -m tests.bench.side_by_side $(ARGS)

bench-scale: $(VENV)/.dev redis ## Drive a real GCS and autoscaler with 2,000 simulated nodes
	$(BIN)/python -m compileall -q shared services
	$(BIN)/python -m tests.bench.scale $(ARGS)

bench-parts: $(VENV)/.dev redis chromium ## Measure single parts of Roost; ARGS="planner faults" picks some
	$(BIN)/python -m compileall -q shared services
	$(BIN)/python -m tests.bench $(ARGS)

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
	$(LOCK) $(ARGS) pyproject.toml --extra dev-libraries -c requirements.lock \
		-o requirements-libraries.lock

redis: $(VENV)/.roost
	@sh scripts/install-redis.sh

chromium: $(VENV)/.dev
	@sh scripts/install-chromium.sh

$(BIN)/pip $(LIBRARIES)/bin/pip: %/bin/pip:
	@$(PYTHON) scripts/make_venv.py $*

$(VENV)/.roost: requirements.lock pyproject.toml | $(BIN)/pip
	@echo "Installing Roost into $(VENV)"
	@$(BIN)/python $(INSTALL) -r requirements.lock -e .
	@$(BIN)/python -m compileall -q shared services
	@touch $@

$(VENV)/.dev: requirements-dev.lock $(VENV)/.roost
	@echo "Installing the development tools into $(VENV)"
	@$(BIN)/python $(INSTALL) -r requirements-dev.lock
	@touch $@

# Compiling all of these packages would take longer than the tests, which import few of their files.
$(LIBRARIES)/.ray: requirements-libraries.lock pyproject.toml | $(LIBRARIES)/bin/pip
	@echo "Installing Roost, Ray and PyTorch into $(LIBRARIES)" >&2
	@$(LIBRARIES)/bin/python $(INSTALL) --no-compile -r requirements-libraries.lock $(TORCH) -e .
	@$(IN_LIBRARIES) sh scripts/install-redis.sh >&2
	@touch $@

$(LIBRARIES)/wheels/%: | $(LIBRARIES)/bin/pip
	@$(LIBRARIES)/bin/python $(INSTALL) --no-compile --no-deps --target $@ "ray==$*.*"
