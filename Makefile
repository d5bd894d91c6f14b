PYTHON ?= python3
BIN := .venv/bin
# Servers that the real-service tests start. `.ci/run` puts them there.
export PATH := $(CURDIR)/$(BIN):$(subst $() ,,$(addsuffix :,$(wildcard $(CURDIR)/.tools/*/bin)))$(PATH)
EXTRAS := $(shell $(PYTHON) -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies'], sep=',')")
# Compiling every installed module takes minutes, and few are ever imported. Those keep their bytecode.
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
# The oldest release that pyproject.toml admits, and the newest that there is.
OTHER_TORCHES := 2.11.0 2.14.1
# The GPU targets install nothing: they run this checkout with .venv if there is one, or else with PYTHON.
FROM_CHECKOUT := PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
# `DEVICE=cpu` tries their own code at a tiny size.
DEVICE := cuda
# One more than CI has cores, since tests also wait.
PYTEST := $(BIN)/pytest -n 3 --dist worksteal --durations 10

.PHONY: setup demo test test-services test-cluster test-long test-gpu test-torch lint reference constraints bench

setup: .venv/all-installed

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(INSTALL) pip

.venv/demo-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[examples]'
	touch $@

.venv/all-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$(EXTRAS)]'
	touch $@ .venv/demo-installed

demo: .venv/demo-installed
	rm -rf examples/runs/digits
	$(BIN)/launcher submit examples/digits.yaml
	$(BIN)/launcher drill examples/digits.yaml --faults 3

test: setup
	$(PYTEST) -m 'not services and not cluster and not long'

test-services: setup
	$(PYTEST) -m 'services and not cluster and not long'

# Two testbeds at a time, since each spends much of its time waiting.
test-cluster: setup
	$(BIN)/pytest -n 2 --dist loadgroup --durations 10 -m 'not long' tests/cluster

test-long: setup
	$(PYTEST) -m long --ignore tests/cluster
	$(BIN)/pytest -m long tests/cluster
	$(MAKE) test-gpu DEVICE=cpu

test-gpu:
	TEST_DEVICE=$(DEVICE) $(FROM_CHECKOUT) -m pytest tests/gpu --noconftest -p tests.support.runs \
		-n auto --maxprocesses 8 --dist worksteal --durations 5 --junit-xml build/test-gpu.xml

# CUDA builds, since only those have the names of torch's NCCL backend.
.tools/torch/%/installed: constraints.txt | $(BIN)/python
	$(BIN)/python -m venv --without-pip $(@D)
	grep -xE '(numpy|pydantic|pytest|pytest-timeout|PyYAML)==.*' constraints.txt \
		| xargs $(BIN)/pip --python $(@D) install --quiet --no-compile torch==$*
	touch $@

test-torch: $(OTHER_TORCHES:%=.tools/torch/%/installed)
	set -e; for python in $(OTHER_TORCHES:%=.tools/torch/%/bin/python); do \
		$$python -m pytest --noconftest tests/trainer/test_torch_private.py; done

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

.tools/peers: benchmarks/requirements.txt | setup
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $@ --requirement $<
	touch $@

.tools/streaming-peers: benchmarks/streaming/requirements.txt | setup
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $@ --requirement $<
	touch $@

ifeq ($(BENCH),gpu)
bench:
	$(FROM_CHECKOUT) -m benchmarks.gpu $(DEVICE) build/bench-gpu.json
else
# `make bench BENCH=recovery` runs one part. The namespace has no route out.
bench: setup .tools/peers .tools/streaming-peers
	unshare --map-root-user --net sh -c 'ip link set lo up && exec $(BIN)/python -m benchmarks $(BENCH)'
endif

reference: setup
	$(BIN)/python -m launcher.reference
	$(BIN)/python k8s/monitoring/generate.py

# Pins what .venv holds. Without the local version, the pin admits both the CPU and the CUDA build of torch.
constraints:
	$(BIN)/pip list --format freeze --exclude-editable | sed 's/+.*//' > constraints.txt
