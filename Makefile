PYTHON ?= python3
BIN = .venv/bin
INSTALL = -m pip install --quiet --no-compile --constraint constraints.txt

# Packages are compiled as they are first imported, which is worth it only if the result is kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test zoo cluster lint wheel bench faults

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo/demo.py

test: .venv/ready
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

zoo: .venv/zoo-ready
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal tests/zoo $(ARGS)

cluster: .venv/ready
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -rs tests/cluster $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: .venv/ready
	rm -rf dist
	$(BIN)/python -m build --wheel

bench: .venv/ready
	$(BIN)/python benchmarks/speed $(ARGS)

faults: .venv/ready
	$(BIN)/python benchmarks/faults $(ARGS)

.venv-demo/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(INSTALL) --editable '.[torch]'
	touch $@

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable '.[dev]' --editable examples/relume-hdf5
	touch $@

# timm comes without torchvision, whose wheels fit only some builds of torch. Its EMA needs none.
.venv/zoo-ready: .venv/ready tests/zoo/requirements.txt
	DS_ACCELERATOR=cpu $(BIN)/python $(INSTALL) --requirement tests/zoo/requirements.txt
	$(BIN)/python $(INSTALL) --no-deps timm
	touch $@
