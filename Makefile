PYTHON ?= python3
BIN = .venv/bin
INSTALL = -m pip install --quiet --no-compile --constraint constraints.txt
OVERLAY = $(PYTHON) -m pip install --quiet --no-compile --no-deps --upgrade --root-user-action ignore \
	--target $(@D)
PARALLEL = --numprocesses auto --maxprocesses 4 --dist worksteal
TORCH_AND_JAX = -k 'not test_examples' tests/backends/torch tests/backends/jax \
	tests/test_version1.py::test_torch tests/test_version1.py::test_jax
FOR_THEIR_TESTS = --editable '.[torch,jax,conformance]' pytest pytest-timeout pytest-xdist safetensors torchdata
AZURITE = azurite@3.35.0
# A network that has only loopback. Root needs no user namespace, in which it could not mount.
LOOPBACK_ONLY = unshare --net $$([ $$(id -u) = 0 ] || echo --map-root-user) \
	sh -c 'ip link set lo up && exec "$$@"' sh

# Packages are compiled as they are first imported, which is worth it only if the result is kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test zoo transformers4 cuda gpu mlx mutants cluster oldest newest exchange docs manual lint wheel bench faults

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo/demo.py

test: .venv/ready
	$(BIN)/pytest $(PARALLEL) $(ARGS)

zoo: .venv/zoo-ready
	$(BIN)/pytest $(PARALLEL) tests/zoo $(ARGS)

cluster: .venv/cluster-ready
	RELUME_TEST_STORES="s3 gs az" RELUME_TEST_AZURITE=$(CURDIR)/build/azurite/node_modules/.bin/azurite-blob \
	$(LOOPBACK_ONLY) $(BIN)/pytest $(PARALLEL) -rs \
		tests/cluster tests/stores $(ARGS)

# The tests that touch torch and JAX, at their lower bounds. The examples are too slow.
oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest $(PARALLEL) $(TORCH_AND_JAX) $(ARGS)

# The same on whatever is newest today, so CI leaves it out.
newest: .venv-newest/ready
	.venv-newest/bin/pytest $(PARALLEL) $(TORCH_AND_JAX) $(ARGS)

exchange: .venv/ready .venv-oldest/ready
	$(BIN)/pytest --numprocesses 2 tests/oldest $(ARGS)

# An overlay puts transformers 4 before the installed one, whose hub client has a pytest plugin.
transformers4: .venv/zoo-ready build/transformers4/ready
	PYTHONPATH=build/transformers4 USE_TF=0 USE_FLAX=0 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p pytest_timeout \
		tests/integrations/transformers tests/zoo/test_transformers_resuming.py \
		$(or $(ARGS),-k "private or collator or epoch or gpt2 or stream or persistent or early")

# The CUDA build of torch on a simulated runtime.
cuda: .venv/ready build/cuda/ready
	$(BIN)/python tests/cuda/simulator -m pytest tests/cuda \
		tests/backends/torch/framework/test_cuda.py tests/backends/torch/framework/test_cuda_ranks.py $(ARGS)

# On a real GPU, with whatever torch and JAX are installed. It installs nothing.
gpu:
	$(PYTHON) benchmarks/gpu $(ARGS)

# MLX is an overlay, since transformers would import it if it were installed.
mlx: .venv/ready build/mlx/ready
	PYTHONPATH=$(CURDIR)/examples/relume-mlx:$(CURDIR)/build/mlx \
		$(BIN)/pytest examples/relume-mlx/tests $(ARGS)

mutants: build/mlx/ready build/mutmut/ready
	PYTHONPATH=$(CURDIR)/build/mlx:$(CURDIR)/build/mutmut $(BIN)/python conformance/mutants.py $(ARGS)

# The site is build/site/index.html. A broken link is a warning, and a warning is a failure.
docs: .venv/docs-ready
	$(BIN)/python -m sphinx --quiet --fresh-env --fail-on-warning docs build/site

manual: .venv/ready
	$(BIN)/pytest $(PARALLEL) tests/manual $(ARGS)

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

# conda-forge has a small build of torch for CPUs. Without it pip takes one of several GB.
.venv-oldest/ready: pyproject.toml tests/oldest/constraints.txt tests/oldest/conda.txt
	rm -rf .venv-oldest
	if command -v micromamba > /dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.venv-oldest" \
			--channel conda-forge --file tests/oldest/conda.txt; \
	else $(PYTHON) -m venv .venv-oldest; fi
	.venv-oldest/bin/python -m pip install --quiet --no-compile --root-user-action ignore \
		--constraint tests/oldest/constraints.txt $(FOR_THEIR_TESTS)
	touch $@

.venv-newest/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python -m pip install --quiet --no-compile $(FOR_THEIR_TESTS)
	touch $@

build/transformers4/ready: Makefile
	$(OVERLAY) transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 datasets==4.1.1
	touch $@

# Without NVIDIA's libraries, which the simulator stands in for. The other two wheels have headers.
build/cuda/ready: Makefile
	rm -rf $(@D)
	$(OVERLAY) torch==2.14.1 nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88
	touch $@

build/mlx/ready: Makefile examples/relume-mlx/pyproject.toml
	$(OVERLAY) mlx==0.32.5 mlx-cpu==0.32.5 ./examples/relume-mlx
	touch $@

build/mutmut/ready: .venv/ready
	$(BIN)/python $(INSTALL) --upgrade --target $(@D) mutmut==3.10.0
	touch $@

# timm comes without torchvision, whose wheels fit only some builds of torch. Its EMA needs none.
# torchtitan comes without its loggers, and without its bound on datasets.
.venv/zoo-ready: .venv/ready tests/zoo/requirements.txt
	DS_ACCELERATOR=cpu $(BIN)/python $(INSTALL) --requirement tests/zoo/requirements.txt
	$(BIN)/python $(INSTALL) --no-deps timm torchtitan spmd_types torch_checkpointing
	touch $@

.venv/docs-ready: .venv/ready docs/requirements.txt
	$(BIN)/python $(INSTALL) --requirement docs/requirements.txt
	touch $@

.venv/cluster-ready: .venv/ready tests/cluster/requirements.txt Makefile
	$(BIN)/python $(INSTALL) --editable '.[gcs,azure]' --requirement tests/cluster/requirements.txt
	npm install --prefix build/azurite --no-package-lock --no-audit --no-fund --ignore-scripts $(AZURITE)
	touch $@
