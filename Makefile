PYTHON ?= python3
BIN := .venv/bin
# Two Ray clusters fit on two cores. The pod tier needs them both, and runs by itself afterwards.
JOBS ?= 2
# uv trusts what pip trusts: the system's certificates.
export UV_NATIVE_TLS = 1
# Runs a module in a network of its own.
ISOLATED := unshare --net sh -c 'ip link set lo up && exec "$$@"' - $(BIN)/python -m

.PHONY: demo test lint quick kuberay generate lock bench soak matrix tools clean

demo: .venv/installed ## Cause the leak on a real local Ray cluster, then find and reap it
	@$(BIN)/lease-reaper demo

test: lint tools ## Every check and every tier
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup --ignore tests/pods
	scripts/build-test-images
	$(BIN)/pytest tests/pods

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: lint ## The tests that need neither Ray nor Kubernetes
	$(BIN)/pytest tests/engine tests/raycluster tests/reporting tests/cli

KUBERAY ?= 1.7.0
KUBERAY_MODULE = github.com/ray-project/kuberay/ray-operator@v$(KUBERAY)
kuberay: tools ## The pod tier beside KubeRay's own operator. Needs root and Go.
	GOBIN="$(CURDIR)/.tools/kuberay" CGO_ENABLED=0 go install $(KUBERAY_MODULE)
	scripts/build-test-images
	KUBERAY_OPERATOR="$(CURDIR)/.tools/kuberay/ray-operator" \
		KUBERAY_CRDS="$$(go env GOMODCACHE)/$(KUBERAY_MODULE)/config/crd/bases" \
		$(BIN)/pytest tests/pods/test_in_pods.py tests/pods/beside_kuberay.py

generate: tools ## The dashboard's JSON and manifests/
	scripts/generate

bench: tools ## Speed and cost, as in docs/benchmarks.md
	$(BIN)/python -m benchmarks.time_to_reclaim
	$(BIN)/python -m benchmarks.state_api
	$(BIN)/python -m benchmarks.sidecar_cost
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python -m benchmarks.operator_cost

SEED ?= 1
FAILOVERS ?= 30
soak: .venv/installed .tools/ray-serve/installed ## Wrong kills under faults. Needs root and nftables.
	$(ISOLATED) benchmarks.soak workaround --seed $(SEED) --failovers $(FAILOVERS)
	$(ISOLATED) benchmarks.soak reaper --seed $(SEED) --failovers $(FAILOVERS)

RAYS ?= 2.9.3 2.34.0 2.46.0 2.52.1 2.55.1 2.58.0 newest
matrix: .venv/installed $(RAYS:%=.tools/ray-%/installed) ## What works on each Ray. Needs root and Redis.
	$(ISOLATED) benchmarks.matrix $(RAYS)

COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
lock: $(BIN)/uv
	$(COMPILE) pyproject.toml --output-file requirements/runtime.txt
	$(COMPILE) pyproject.toml --extra demo --group dev --constraint requirements/runtime.txt \
		--output-file requirements/dev.txt
	$(COMPILE) requirements/ray-2.52.1.in --output-file requirements/ray-2.52.1.txt
	$(COMPILE) requirements/ray-serve.in --output-file requirements/ray-serve.txt

tools: .venv/installed .tools/ray-2.52.1/installed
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
