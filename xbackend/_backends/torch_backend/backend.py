"""PyTorch as a backend."""

from xbackend._backends.torch_backend import (
    arrays,
    batch_norm,
    distributed,
    engine,
    generators,
    gpu,
    layers,
    loaders,
    models,
    multi_tensor,
    operations,
    optimizer_state,
    optimizers,
    probing,
)
from xbackend._core.backend import Backend

BACKEND = Backend(
    arrays=arrays,
    operations=operations,
    models=models,
    layers=layers,
    engine=engine.TorchEngine,
    multi_tensor=multi_tensor,
    batch_norm=batch_norm,
    loaders=loaders,
    optimizers=optimizers,
    optimizer_state=optimizer_state,
    generators=generators,
    distributed=distributed,
    gpu=gpu,
    probing=probing,
)
