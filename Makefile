# Each target first makes the environment, if it is missing or pyproject.toml has changed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

ifneq ($(wildcard ../shared/data),)
export ADAPTDET_DATA ?= $(abspath ../shared/data)
endif

.PHONY: demo test lint check-wheel notebooks reproduce bench gpu-kit test-gpu bench-gpu weights runtime-model install

demo: $(INSTALLED)
	$(BIN)/adaptdet demo

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-wheel: $(INSTALLED)
	$(BIN)/python .ci/check_wheel.py

# Runs them in place, so that they show their pictures when opened.
notebooks: $(INSTALLED)
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb

reproduce: $(INSTALLED)
	$(BIN)/python -m benchmarks.reproduce $(PARTS)

# For example: make bench PARTS="headline kernels". PARTS=--help lists them.
bench: $(INSTALLED)
	$(BIN)/python -m pip install --quiet openvino opencv-contrib-python-headless
	$(BIN)/python -m pip install --quiet --no-deps trackers # Its own OpenCV would clash with ours.
	$(BIN)/python -m benchmarks $(PARTS)

# Where the kit exists, the GPU targets use the host's own Python with it, and need no network.
KIT ?= build/gpu
ifeq ($(wildcard $(KIT)/wheels),)
GPU_NEEDS := $(INSTALLED)
GPU_PYTHON := $(BIN)/python
else
GPU_NEEDS := $(KIT)/site
GPU_PYTHON := ADAPTDET_OFFLINE=1 ADAPTDET_DATA=$(abspath $(KIT))/data PYTHONPATH=$(CURDIR):$(CURDIR)/runtime:$(abspath $(KIT))/site $(PYTHON)
endif

gpu-kit: $(INSTALLED)
	$(BIN)/python -m benchmarks.kit pack $(KIT) $(HOST_PYTHON)

$(KIT)/site:
	$(PYTHON) -m benchmarks.kit unpack $(KIT)

test-gpu: $(GPU_NEEDS)
	$(GPU_PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch sees no GPU.')"
	ADAPTDET_TRITON=1 $(GPU_PYTHON) -m pytest tests/cuda
	ADAPTDET_TRITON=0 $(GPU_PYTHON) -m pytest tests/cuda/test_paths.py tests/cuda/test_adapting.py

bench-gpu: $(GPU_NEEDS)
	ADAPTDET_TRITON=1 $(GPU_PYTHON) -m benchmarks gpu

STILLS = --labels $(ADAPTDET_DATA)/train/inria/train.json --negatives $(ADAPTDET_DATA)/train/negatives
# GATHERED is the folder that benchmarks/gather_stills.py makes.
GATHERED ?= build/stills
POSES = --labels $(GATHERED)/people.json --negatives $(GATHERED)/negatives cutouts=$(GATHERED)/cutouts teacher=detr
weights: $(INSTALLED)
	$(BIN)/adaptdet train dpm $(STILLS) --out build/weights/dpm.safetensors
	$(BIN)/adaptdet train cascade $(STILLS) --out build/weights/cascade.safetensors
	$(BIN)/adaptdet train net $(POSES) --out build/weights/net.safetensors
	$(BIN)/adaptdet train net $(POSES) --out build/weights/net-large.safetensors \
		size=large start=build/weights/net.safetensors rounds=1 steps=3000 rate=0.0008
	$(BIN)/adaptdet train masks --masks $(ADAPTDET_DATA)/train/masks --out build/weights/masks.safetensors
	cp build/weights/*.safetensors adaptdet/weights/
	$(MAKE) runtime-model

# The runtime cannot read safetensors, so it ships its own copy of the bundled network.
runtime-model: $(INSTALLED)
	$(BIN)/python -c "from adaptdet import load; from adaptdet.detectors.net.export import save_for_runtime; \
		save_for_runtime(load('net'), 'runtime/adaptdet_runtime/detection/net.onnx')"

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV) || { echo "Python 3.11 to 3.13 with venv is needed. On Debian: apt install python3-venv"; exit 1; }
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
