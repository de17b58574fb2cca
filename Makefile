# Each target sets up .venv first. None needs root or a GPU.

PYTHON ?= python3
BIN := .venv/bin
comma := ,

# The CUDA extra that the NVIDIA driver supports, if there is one.
CUDA_MAJOR := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')
CUDA := $(if $(filter-out 9 10 11,$(CUDA_MAJOR)),$(comma)cuda$(if $(filter 12,$(CUDA_MAJOR)),12,13))

.PHONY: demo test fuzz lint

demo: .venv/has-examples
	$(BIN)/python examples/heat.py

test: .venv/has-dev
	$(BIN)/pytest -n auto --dist worksteal $(PYTEST_ARGS)

# Random programs against the interpreter. A thousand seeds take about an hour of one core.
SEEDS ?= 100:1100
fuzz: .venv/has-dev
	GK_FUZZ_SEEDS=$(SEEDS) $(BIN)/pytest -n auto --dist worksteal tests/fuzz $(PYTEST_ARGS)

# mypy names a package after its folder, so it is given a link called gk.
lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	root="$$PWD" && site=$$(mktemp -d) && trap 'rm -r "$$site"' EXIT && ln -s "$$root" "$$site/gk" && \
		cd "$$site" && MYPYPATH=. "$$root/$(BIN)/mypy" --strict -p gk \
		--config-file "$$root/pyproject.toml" --cache-dir "$$root/.mypy_cache"
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gk needs Python 3.11 or later: try `make PYTHON=python3.11`")'
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*,cpu$(CUDA)]"
	@touch $@
