PYTHON ?= python3
CONFIG ?= config.yaml
BIN := .venv/bin
UV := .venv-uv/bin/uv
DEFAULT_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
RETRIEVAL_MODELS := sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
DOWNLOAD := $(BIN)/hf download --quiet --include '*.json' --include '*.txt' --include 'model.safetensors'

.PHONY: install model serve test slow-models test-slow test-clients test-agents installs test-installs lint

install: .venv/installed

# Any python3 can install uv, which then finds or downloads the Python that .python-version names.
$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml uv.lock .python-version | $(UV)
	@echo "Installing into .venv, which takes a few minutes the first time."
	$(UV) sync --quiet --locked
	touch $@

model: install
	$(BIN)/hf download --quiet $(DEFAULT_MODEL) --include '*.json' --include 'model*.safetensors' --exclude '*/*'
	$(BIN)/hf download --quiet openai/whisper-tiny tokenizer.json tokenizer_config.json
	$(BIN)/hf download --quiet google-t5/t5-small tokenizer.json tokenizer_config.json
	$(BIN)/hf download --quiet ibm-granite/granite-4.0-350m tokenizer.json

# Without the test group: it has pandas, whose import by Serve slows the start of every Ray worker.
serve: | $(UV)
	@test -d .venv || echo "Installing into .venv, which takes a few minutes the first time."
	@$(UV) sync --quiet --locked --no-default-groups --inexact
	@exec $(BIN)/headrace serve $(CONFIG)

# The tests that share the Ray cluster mostly wait, so the others run beside them.
test: model
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

# The real weights that only the slow tests load.
slow-models: model .venv-promtool .venv-seaweedfs .venv-kubernetes
	$(BIN)/hf download --quiet openai-community/gpt2 --include '*.json' --include 'model.safetensors' --exclude '*/*'
	$(BIN)/hf download --quiet ibm-granite/granite-4.0-350m --exclude '*/*'
	$(BIN)/hf download --quiet HuggingFaceTB/SmolVLM-256M-Instruct --exclude '*/*'
	for name in sentence-transformers/all-mpnet-base-v2 intfloat/e5-small-v2 $(RETRIEVAL_MODELS); do $(DOWNLOAD) $$name || exit; done

# A local object store, for the tests of s3:// and gs://.
.venv-seaweedfs:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs

# From Debian's package, as conda-forge's Prometheus has no promtool.
.venv-promtool:
	directory=$$(mktemp -d) && cd $$directory && apt-get download -qq prometheus && dpkg-deb --extract *.deb $(CURDIR)/$@

# A Kubernetes API server, to validate the manifests.
.venv-kubernetes:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge kubernetes-server etcd

test-slow: slow-models .venv-speculators/installed
	$(BIN)/pytest -m slow

# The reference for draft models, which pins older versions of torch and transformers.
.venv-speculators/installed: tests/worker/drafters/requirements.txt | $(UV)
	$(UV) venv --quiet --clear .venv-speculators
	$(UV) pip install --quiet --no-config --python .venv-speculators --requirement $<
	touch $@

# The manual's client libraries, in an environment of their own, against config.yaml and configs/retrieval.yaml.
test-clients: model .venv-clients/installed
	for name in $(RETRIEVAL_MODELS); do $(DOWNLOAD) $$name || exit; done
	$(BIN)/pytest tests/clients/snippets.py --clients-env .venv-clients

.venv-clients/installed: tests/clients/requirements.txt | $(UV)
	$(UV) venv --quiet --clear .venv-clients
	$(UV) pip install --quiet --python .venv-clients --requirement $<
	touch $@

# Coding agents and agent SDKs against a scripted model, in a network namespace that has only loopback.
test-agents: model .venv-agents/installed
	HF_HUB_OFFLINE=1 unshare --net --map-root-user sh -c 'ip link set lo up && $(BIN)/pytest tests/agents/recipes.py'

.venv-agents/installed: tests/agents/package.json tests/agents/requirements.txt | $(UV)
	$(UV) venv --quiet --clear $(@D)
	$(UV) pip install --quiet --python $(@D) --requirement tests/agents/requirements.txt
	cp tests/agents/package.json $(@D)
	npm install --silent --no-audit --no-fund --prefix $(@D)
	touch $@

# The last commit, installed by pip and by uv from a wheel and from a git URL, each in a clean environment.
COMMIT := $(shell git rev-parse --short HEAD 2>/dev/null)
SOURCE_wheel := .venv-build/$(COMMIT)/headrace-*.whl
SOURCE_git := git+file://$(CURDIR)
installs: $(foreach name,pip-wheel pip-git uv-wheel uv-git,.venv-$(name)/$(COMMIT))

test-installs: model installs
	$(BIN)/pytest tests/cli/installs.py

.venv-build/$(COMMIT): | $(UV)
	$(UV) venv --quiet --clear --seed .venv-build
	.venv-build/bin/pip wheel --quiet --no-deps --wheel-dir $@ $(SOURCE_git)

.venv-pip-%/$(COMMIT): .venv-build/$(COMMIT)
	$(UV) venv --quiet --clear --seed $(@D)
	$(@D)/bin/pip install --quiet $(SOURCE_$*)
	touch $@

.venv-uv-%/$(COMMIT): .venv-build/$(COMMIT)
	$(UV) venv --quiet --clear $(@D)
	$(UV) pip install --quiet --no-config --compile-bytecode --python $(@D) $(SOURCE_$*)
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
