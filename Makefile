# make demo [BACKEND=chainer] [ARGS="--devices cpu,cpu"]
# make test [ENVS=lint,chainer]
# make test-kernels

PYTHON ?= python3
BACKEND ?= pytorch

EXTRA_pytorch := torch
EXTRA_torch := torch
EXTRA_chainer := chainer
EXTRA := $(EXTRA_$(BACKEND))
DEMO := .venv-$(EXTRA)

# Old pip reads the first when it builds Chainer, and new pip the second.
PINNED := PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt

TOX := TOX_PARALLEL_NO_SPINNER=1 .venv-tox/bin/tox run-parallel --parallel 2

.PHONY: demo test test-kernels

demo:
	$(if $(EXTRA),,$(error BACKEND is "$(BACKEND)". Use pytorch or chainer))
	test -x $(DEMO)/bin/pip || $(PYTHON) -m venv $(DEMO)
	$(PINNED) $(DEMO)/bin/pip install --quiet ".[$(EXTRA),examples]"
	$(DEMO)/bin/python examples/asr/train.py --backend $(BACKEND) --out exp/demo --overwrite $(ARGS)

test: .venv-tox/bin/tox
	$(TOX) $(if $(ENVS),-e $(ENVS))

test-kernels: .venv-tox/bin/tox
	$(TOX) -m kernels

.venv-tox/bin/tox:
	$(PYTHON) -m venv .venv-tox
	.venv-tox/bin/pip install --quiet "tox>=4.21"
