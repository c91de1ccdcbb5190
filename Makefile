# Each target sets up what it needs. ACCELERATOR=cuda or tpu installs that build of JAX.
ACCELERATOR ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda)
WORKDIR ?= runs/quickstart
# An accelerator serves one process at a time.
PYTEST_FLAGS ?= $(if $(ACCELERATOR),,-n auto --maxprocesses=8 --dist=loadscope)

UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo .tools/bin/uv)
PROJECT := '.$(if $(ACCELERATOR),[$(ACCELERATOR)])'
INSTALL := $(UV) pip install --quiet --compile-bytecode --constraints requirements.lock --editable $(PROJECT)
COMPILE := $(UV) pip compile --quiet --universal --no-annotate --no-header --group dev pyproject.toml
OLDEST_PYTHON := 3.12
OLDEST_JAX := 0.11.2

.PHONY: quickstart install test test-all test-oldest check-install lock uv

quickstart: install
	.venv/bin/hybrid-jax sweep --config=quickstart --workdir=$(WORKDIR)

install: uv
	$(UV) venv --quiet --allow-existing .venv
	$(INSTALL) --python .venv

# An environment of its own, because the tests' CUDA plugin complains where there is no GPU.
test: uv
	$(UV) venv --quiet --allow-existing .venv-test
	$(INSTALL) --python .venv-test --group dev
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/mypy
	.venv-test/bin/pytest $(PYTEST_FLAGS)

test-all:
	$(MAKE) test PYTEST_FLAGS='$(PYTEST_FLAGS) --thorough'

# GPU hosts that can install nothing run the source tree on these versions.
test-oldest: uv
	PYENV_VERSION=$(OLDEST_PYTHON) $(UV) venv --quiet --no-project --allow-existing \
		--python $(OLDEST_PYTHON) .venv-oldest
	$(UV) pip sync --quiet --python .venv-oldest requirements-oldest.lock
	.venv-oldest/bin/pytest -m compiles_kernels $(PYTEST_FLAGS)

check-install: uv
	UV=$(UV) bash .ci/check-install

lock: uv
	$(COMPILE) --upgrade --output-file requirements.lock
	echo 'jax==$(OLDEST_JAX)' | $(COMPILE) --upgrade --python-version $(OLDEST_PYTHON) --constraints - \
		--output-file requirements-oldest.lock

uv:
	@$(UV) --version >/dev/null 2>&1 || { python3 -m venv .tools && .tools/bin/pip install --quiet uv; }
