# Each target sets up .venv first. None needs root or a GPU.

# The release that .python-version names, if it is installed.
PINNED := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED) -c '' 2>/dev/null && echo $(PINNED) || echo python3)
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --dist worksteal
comma := ,

# The CUDA extra that the NVIDIA driver supports, if there is one.
CUDA_MAJOR := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')
CUDA := $(if $(filter-out 9 10 11,$(CUDA_MAJOR)),$(comma)cuda$(if $(filter 12,$(CUDA_MAJOR)),12,13))

.PHONY: demo test test-slow test-all fuzz lint

demo: .venv/has-examples
	$(BIN)/python examples/heat.py

# After the first run, the drivers compile only the kernels whose generated source has changed.
test: .venv/has-dev
	$(PYTEST) -m 'not slow' --kernel-cache=out/test-kernels $(PYTEST_ARGS)

# What `make test` leaves out: long campaigns, install tests, other long tests, and
# repeats on further devices.
test-slow: .venv/has-dev
	$(PYTEST) -m slow $(PYTEST_ARGS)

# Every test on every device, with the drivers' optimisers always on.
test-all: .venv/has-dev
	GK_TEST_DEVICES='*' $(PYTEST) --optimise $(PYTEST_ARGS)

# Damaged programs and hostile text on new seeds, and then a campaign of generated programs, which
# skips the seeds that are already in its log.
TIMES ?= 50
SEEDS ?= 0:20000
MINUTES ?= 60
fuzz: .venv/has-dev
	GK_FUZZ_TIMES=$(TIMES) $(BIN)/pytest -n auto tests/fuzz/test_damaged.py tests/fuzz/test_text.py $(PYTEST_ARGS)
	$(BIN)/python tests/fuzz/campaign.py run out/fuzz-$$(git describe --always --dirty 2>/dev/null).log \
		--seeds $(SEEDS) --seconds $$((60 * $(MINUTES))) --jobs $$(getconf _NPROCESSORS_ONLN)

# mypy names a package after its folder, so it is given a link called gk.
lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	root="$$PWD" && site=$$(mktemp -d) && trap 'rm -r "$$site"' EXIT && ln -s "$$root" "$$site/gk" && \
		cd "$$site" && MYPYPATH=. "$$root/$(BIN)/mypy" --strict -p gk \
		--config-file "$$root/pyproject.toml" --cache-dir "$$root/.mypy_cache"
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("gk needs Python 3.14 or later: try `make PYTHON=python3.14`")'
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*,cpu$(CUDA)]"
	@touch $@
