PYTHON ?= python3
BIN := .venv/bin
# uv trusts what pip trusts: the system's certificates.
export UV_NATIVE_TLS = 1
# Runs a module in a network of its own.
ISOLATED := unshare --net sh -c 'ip link set lo up && exec "$$@"' - $(BIN)/python -m

.PHONY: demo playground test test-all test-long lint quick simulate kuberay generate picture lock bench soak matrix tools schemas record clean

demo: .venv/installed ## Cause the leak on a real local Ray cluster, then find and reap it
	@$(BIN)/lease-reaper demo

playground: .venv/installed ## A small fleet on this machine, until Ctrl-C. Needs micromamba and gcc.
	@scripts/install-tools kube
	@$(BIN)/python -m tests.playground

test: .venv/installed ## Every check and every tier, without the tests marked `long`
	@scripts/check test

LONG_RAYS := $(patsubst %,.tools/ray-%/installed,2.40.0 2.9.3-serve libraries)

test-all: .venv/installed $(LONG_RAYS) ## Every check and every test
	@scripts/check test-all

test-long: .venv/installed $(LONG_RAYS) ## Only the tests that `make test` leaves out
	@scripts/check test-long

lint: .venv/installed
	@scripts/check lint

quick: .venv/installed schemas ## The checks, and the tests that need neither Ray nor Kubernetes
	@scripts/check quick

SEEDS ?= 2000
FIRST ?= 0
simulate: .venv/installed ## Many seeds of the simulation
	$(BIN)/python -m tests.simulation --seeds $(SEEDS) --first $(FIRST)

KUBERAY ?= 1.7.0
KUBERAY_MODULE = github.com/ray-project/kuberay/ray-operator@v$(KUBERAY)
kuberay: tools ## The pod tier beside KubeRay's own operator. Needs root and Go.
	GOBIN="$(CURDIR)/.tools/kuberay" CGO_ENABLED=0 go install $(KUBERAY_MODULE)
	scripts/build-test-images --all
	KUBERAY_OPERATOR="$(CURDIR)/.tools/kuberay/ray-operator" \
		KUBERAY_CRDS="$$(go env GOMODCACHE)/$(KUBERAY_MODULE)/config/crd/bases" \
		$(BIN)/pytest -k '$(ONLY)' tests/pods/*kuberay*.py tests/pods/test_*.py

generate: tools ## The dashboard's JSON and manifests/
	scripts/generate

picture: .venv/installed ## The pictures in docs/, from the playground. Needs Chromium too.
	@scripts/install-tools kube
	$(BIN)/python -m benchmarks.picture

bench: tools .tools/ray-2.9.3/installed ## Speed and cost, as in docs/benchmarks.md
	$(BIN)/python -m benchmarks.time_to_reclaim
	$(BIN)/python -m benchmarks.state_api
	$(BIN)/python -m benchmarks.sidecar_cost
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python -m benchmarks.operator_cost
	$(BIN)/python -m benchmarks.page_size
	$(BIN)/python -m benchmarks.fleet

SEED ?= 1
FAILOVERS ?= 11
soak: tools .tools/ray-libraries/installed ## Wrong kills under faults. Needs root and nftables.
	$(ISOLATED) benchmarks.soak workaround --seed $(SEED) --failovers $(FAILOVERS)
	$(ISOLATED) benchmarks.soak watch --seed $(SEED) --failovers $(FAILOVERS)
	$(ISOLATED) benchmarks.soak operator --seed $(SEED) --failovers $(FAILOVERS)

RAYS ?= 2.9.3 2.34.0 2.40.0 2.46.0 2.52.1 2.55.1 2.58.0 newest
matrix: tools $(RAYS:%=.tools/ray-%/installed) .tools/ray-libraries/installed ## What works on each Ray. Needs root and Redis.
	$(ISOLATED) benchmarks.matrix $(RAYS)
	$(ISOLATED) benchmarks.libraries
	$(ISOLATED) benchmarks.harm

RECORDED ?= $(patsubst tests/data/replies/%.json,%,$(wildcard tests/data/replies/*.json))
schemas: $(RECORDED:%=.tools/schemas/%/installed)

record: .venv/installed schemas $(RECORDED:%=.tools/ray-%/installed) ## Ray's replies, for tests/recorded. Needs root and Redis.
	$(ISOLATED) tests.recorded.record $(RECORDED)

COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
lock: $(BIN)/uv
	$(COMPILE) pyproject.toml --output-file requirements/runtime.txt
	$(COMPILE) pyproject.toml --extra demo --group dev --constraint requirements/runtime.txt \
		--output-file requirements/dev.txt
	$(COMPILE) requirements/ray-2.52.1.in --output-file requirements/ray-2.52.1.txt
	$(COMPILE) requirements/ray-2.9.3-serve.in --output-file requirements/ray-2.9.3-serve.txt
	$(COMPILE) requirements/ray-libraries.in --output-file requirements/ray-libraries.txt

tools: .venv/installed schemas .tools/ray-2.52.1/installed
	scripts/install-tools

clean:
	rm -rf .venv .tools

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# Without bytecode, Ray can take 40 s to start on busy cores.
.venv/installed: requirements/dev.txt pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --requirement $<
	$(BIN)/uv pip install --quiet --python .venv --no-deps --editable .
	touch $@

# Only the modules that Ray generates from its protos. They are read and never run, so one wheel
# serves on every platform.
.tools/schemas/%/installed: | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python .venv --python-version 3.11 --python-platform linux \
		--no-deps --target $(@D)/wheel 'ray==$*'
	cp $(@D)/wheel/ray/core/generated/*_pb2.py $(@D)
	rm -rf $(@D)/wheel
	touch $@

.tools/ray-%/installed: requirements/ray-%.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --compile-bytecode --requirement $<
	touch $@

# The matrix's other versions have no lock. Old ones break on a new click or setuptools.
.tools/ray-%/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --compile-bytecode \
		$(if $(filter newest,$*),'ray[default]','ray[default]==$*' 'click<8.2' 'setuptools<80')
	touch $@
