"""The `Gpu` protocol for PyTorch: what its build can do."""

import torch

from xbackend._core.cuda_support import Build
from xbackend._core.protocols import HostArray


def _nccl_version() -> str | None:
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return None
    return ".".join(map(str, torch.cuda.nccl.version()[:3]))


def build() -> Build:
    title = f"PyTorch {torch.__version__}"
    replace = "Install another build of PyTorch: https://pytorch.org/get-started/locally/"
    if torch.version.cuda is None:
        # A build for ROCm has RCCL under NCCL's name.
        return Build(title, replace=replace, nccl=_nccl_version() if torch.version.hip else None)
    major, minor = map(int, torch.version.cuda.split(".")[:2])
    targets = tuple(torch.cuda.get_arch_list())
    return Build(
        title, (major, minor), targets, replace, nccl=_nccl_version(), install_nccl=replace
    )


def trial_model(values: HostArray) -> torch.nn.Module:
    """A model for the doctor to train, whose one parameter is `logits`."""
    model = torch.nn.Module()
    model.logits = torch.nn.Parameter(torch.tensor(values))
    return model
