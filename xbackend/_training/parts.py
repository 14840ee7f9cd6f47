"""A backend's training modules, typed."""

from xbackend._core import registry
from xbackend._core.training_protocols import Engines, Generators, Groups, Optimizers


def engines(backend: str) -> Engines:
    return registry.part(backend, "engine")


def generators(backend: str) -> Generators:
    return registry.part(backend, "generators")


def groups(backend: str) -> Groups:
    return registry.part(backend, "group")


def optimizers(backend: str) -> Optimizers:
    return registry.part(backend, "optimizers")
