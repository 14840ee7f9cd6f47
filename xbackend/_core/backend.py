"""All that a backend supplies. Each fills one of these in, in its `backend.py`.

The fields are modules, which mypy checks against the protocols.
"""

from dataclasses import dataclass

from xbackend._core.protocols import Array, Arrays, Model, Models
from xbackend._core.protocols.checkpoints import Layers, OptimizerState
from xbackend._core.protocols.distributed import Distributed
from xbackend._core.protocols.operations import Gpu, Operations
from xbackend._core.protocols.probing import Probing
from xbackend._core.protocols.training import (
    BatchNorm,
    Engine,
    Generators,
    Loaders,
    MultiTensor,
    Optimizers,
)


@dataclass(frozen=True)
class ArrayBackend:
    """The part of a backend that bare NumPy and CuPy arrays have too."""

    arrays: Arrays
    operations: Operations


@dataclass(frozen=True)
class Backend(ArrayBackend):
    models: Models
    layers: Layers
    engine: type[Engine]
    multi_tensor: MultiTensor
    batch_norm: BatchNorm
    loaders: Loaders
    optimizers: Optimizers
    optimizer_state: OptimizerState
    generators: Generators
    distributed: Distributed
    gpu: Gpu
    probing: Probing


def saved_arrays(models: Models, model: Model) -> dict[str, Array]:
    """The live parameters and buffers, by name."""
    return {**models.parameters(model), **models.buffers(model)}
