PYTHON ?= python3
INSTALL := .venv/bin/pip install --quiet --disable-pip-version-check
OLDEST := .venv/oldest-transformers
IN_VENV := PATH="$(CURDIR)/.venv/bin:$$PATH"
PYTEST := pytest -q -n auto --maxprocesses 4 --dist worksteal
ON_MOCK_GPU := $(IN_VENV) TRITON_INTERPRET=0 $(PYTEST) tests/mock_gpu tests/hf/cache/test_gpu.py
# Without plugins: the newer huggingface_hub registers one that the older lacks.
ON_OLDEST := $(IN_VENV) PYTHONPATH="$(CURDIR)/$(OLDEST)" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist.plugin

.PHONY: demo test test-slow test-families test-kernels lint gpu-check has-gpu

demo: .venv/library
	.venv/bin/tq-eval demo

test: .venv/everything $(OLDEST)
	$(IN_VENV) $(PYTEST) -m "not slow" --ignore tests/mock_gpu
	$(ON_MOCK_GPU) -m "not slow"
	$(ON_OLDEST) -m "not slow" tests/hf/test_enabling.py tests/hf/test_chunks.py tests/hf/cache/test_families.py tests/hf/prefixes/test_prefix_cache.py tests/hf/prefixes/test_images.py

test-slow: .venv/everything $(OLDEST)
	$(IN_VENV) $(PYTEST) -m slow --ignore tests/mock_gpu
	$(ON_MOCK_GPU) -m slow tests/hf/cache/test_generate.py::test_generate_on_the_triton_kernels

test-families: .venv/everything $(OLDEST)
	$(ON_OLDEST) tests/hf --ignore tests/hf/serving tests/eval/test_baselines.py tests/eval/test_bench.py
	.venv/bin/python tests/sweep.py

test-kernels: .venv/everything
	$(IN_VENV) $(PYTEST) tests/kernels
	$(ON_MOCK_GPU)
	.venv/bin/python tools/modelled_cycles.py

lint: .venv/everything
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache
	.venv/bin/mypy

# It installs nothing: it uses the machine's own torch, transformers, Triton, Numba, pytest, pytest-xdist and hypothesis.
gpu-check: has-gpu
	$(PYTHON) tools/gpu_check.py --out "$(or $(OUT),results)" $(if $(PARTS),--parts $(PARTS))

has-gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'This needs a CUDA GPU.')"

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/library: pyproject.toml constraints.txt | .venv/bin/pip
	$(INSTALL) -c constraints.txt -e .
	touch $@

.venv/everything: pyproject.toml constraints.txt | .venv/bin/pip
	$(INSTALL) -c constraints.txt -e ".[dev]"
	touch $@ .venv/library

# Laid over .venv through PYTHONPATH, so that torch is installed only once.
$(OLDEST): tests/oldest-transformers.txt | .venv/bin/pip
	rm -rf $@
	$(INSTALL) --no-deps --target $@ -r $<
