"""xbackend's format, which docs/checkpoint_format.md specifies.

Every later release must read what this one writes. Readers pass over keys that they do not know,
so add keys freely, and raise `VERSION` only where an older reader would go wrong.
"""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from xbackend._checkpoints.contents import Checkpoint, Stored, Weights
from xbackend._checkpoints.formats import container, faults, limits, trees
from xbackend._checkpoints.formats.manifest import is_well_formed
from xbackend._core.version import name_and_version
from xbackend.errors import CheckpointError

VERSION = 2
_VERSION_KEY = "format_version"
_MANIFEST_KEY = "xbackend.manifest"
_CHECKSUM_KEY = "xbackend.checksum"
_REAL_DTYPES = {"complex64": "float32", "complex128": "float64"}
_COMPLEX_DTYPES = {real: whole for whole, real in _REAL_DTYPES.items()}


def _as_real(stored: Stored) -> Stored:
    def read() -> Any:
        values = stored.read()
        return np.stack([values.real, values.imag], axis=-1)

    return Stored(_REAL_DTYPES[stored.dtype], (*stored.shape, 2), read)


def _as_complex(stored: Stored) -> Stored:
    dtype = _COMPLEX_DTYPES[stored.dtype]
    return Stored(dtype, stored.shape[:-1], lambda: stored.read().view(dtype)[..., 0])


def write(path: Path, checkpoint: Checkpoint) -> None:
    weights = checkpoint.weights
    ties = weights.ties
    tensors = {name: stored for name, stored in weights.tensors.items() if name not in ties}

    def keep(where: str, stored: Stored) -> str:
        name = f"@{where}"
        while name in tensors or name in ties:
            name += "'"
        tensors[name] = stored
        return name

    manifest = {
        "writer": name_and_version(),
        "step": checkpoint.step,
        "model": {
            "backend": weights.backend,
            "names": list(weights.tensors),
            "ties": ties,
            "unshaped": weights.unshaped,
            "links_only": weights.links_only,
            **({"named_links": sorted(weights.named_links)} if weights.named_links else {}),
            "layers": trees.encode(weights.layers, "layers"),
            "objects": trees.encode(weights.objects, "model", keep),
            "metadata": trees.encode(weights.metadata, "metadata"),
        },
        "updater": trees.encode(checkpoint.updater, "updater", keep),
        "batches": trees.encode(checkpoint.batches, "batches", keep),
        "extra": trees.encode(checkpoint.extra, "extra", keep),
        "state": trees.encode(checkpoint.state, "state", keep),
    }
    # A file that this release writes must be one that it reads.
    longest_name = max(map(len, [*weights.names, *weights.layers]), default=0)
    if trees.depth(manifest) > limits.DEPTH or longest_name > limits.NAME_CHARACTERS:
        raise CheckpointError(
            f"Cannot write {path}: a checkpoint holds values nested at most {limits.DEPTH} "
            f"deep, under names of at most {limits.NAME_CHARACTERS} characters. Flatten them."
        )
    complex_names = [name for name, stored in tensors.items() if stored.dtype in _REAL_DTYPES]
    tensors.update({name: _as_real(tensors[name]) for name in complex_names})

    def metadata_for(checksums: dict[str, str]) -> dict[str, str]:
        whole = {**manifest, "complex": complex_names, "checksums": checksums}
        text = json.dumps(whole, separators=(",", ":"), allow_nan=False)
        return {
            _VERSION_KEY: str(VERSION),
            _CHECKSUM_KEY: container.checksum(text.encode()),
            _MANIFEST_KEY: text,
        }

    container.write(path, tensors, metadata_for)


def wrote(reader: container.Reader) -> bool:
    return any(key.startswith("xbackend.") for key in reader.metadata)


def read(reader: container.Reader, path: str) -> Checkpoint:
    with faults.parsing(path, "its manifest"):
        version = int(reader.metadata[_VERSION_KEY])
        if version > VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, which is newer than the version "
                f"{VERSION} that {name_and_version()} reads. Upgrade xbackend."
            )
        text = reader.metadata[_MANIFEST_KEY]
        if version < 1:
            raise faults.corrupt(path, f"there is no format version {version}")
        if container.checksum(text.encode()) != reader.metadata[_CHECKSUM_KEY]:
            raise faults.corrupt(path, "its manifest fails its checksum")
        manifest = json.loads(text)
        limits.check_depth(trees.depth(manifest), path)
        tensors = reader.tensors(manifest["checksums"])
        tensors.update({name: _as_complex(tensors[name]) for name in manifest["complex"]})
        model = manifest["model"]
        decode = functools.partial(trees.decode, tensors=tensors, backend=model["backend"])
        weights = Weights(
            backend=model["backend"],
            tensors={name: tensors[model["ties"].get(name, name)] for name in model["names"]},
            layers=decode(model["layers"]),
            unshaped=model["unshaped"],
            objects=decode(model["objects"]),
            links_only=model["links_only"],
            named_links=frozenset(model.get("named_links", ())),
            metadata=decode(model.get("metadata")),
        )
        checkpoint = Checkpoint(
            weights,
            updater=decode(manifest["updater"]),
            batches=decode(manifest["batches"]),
            extra=decode(manifest["extra"]),
            state=decode(manifest.get("state", {})),
            step=manifest["step"],
            origin=f"{manifest['writer']}, format version {version}",
        )
        if not is_well_formed(checkpoint):
            raise faults.corrupt(path, "its manifest does not follow the format")
        return checkpoint
