"""What `xbackend inspect` prints."""

import json
import math
from collections.abc import Sequence

from xbackend._checkpoints.contents import Checkpoint, Weights, is_stored
from xbackend._checkpoints.formats.opening import FilePath, as_path, open_checkpoint
from xbackend._core import nested, registry


def describe(path: FilePath) -> str:
    """The origin, step, names and shapes of any file that `load` reads. It needs no framework."""
    with open_checkpoint(as_path(path, "inspect")) as checkpoint:
        checkpoint.verify()
        facts = [(f"{label}:", str(value)) for label, value in _facts(checkpoint).items()]
        return f"{_table(facts)}\n\n{_table(_arrays(checkpoint.weights))}"


def _facts(checkpoint: Checkpoint) -> dict[str, object]:
    weights, optimizer = checkpoint.weights, (checkpoint.updater or {}).get("optimizer", {})
    framework = registry.FRAMEWORKS.get(weights.backend or "")
    distinct = set(weights.tensors.values())
    facts = {
        "origin": checkpoint.origin,
        "backend": framework.title if framework else "not recorded",
        "model": weights.layers.get("", {}).get("type"),
        "step": checkpoint.step,
        "optimizer": optimizer.get("algorithm") or optimizer.get("type"),
        "epoch": (checkpoint.batches or {}).get("epoch"),
        "extra": None if checkpoint.extra is None else _as_text(checkpoint.extra),
        "state": ", ".join(checkpoint.state) or None,
        "values": f"{sum(math.prod(each.shape) for each in distinct):,} in {len(distinct)} arrays",
    }
    return {label: value for label, value in facts.items() if value is not None}


def _as_text(extra: object) -> str:
    extra = nested.map_leaves(
        lambda leaf: f"<{leaf.dtype} {leaf.shape}>" if is_stored(leaf) else leaf,
        extra,
        is_leaf=is_stored,
    )
    try:
        return json.dumps(extra, ensure_ascii=False)
    except TypeError:
        return repr(extra)


def _arrays(weights: Weights) -> list[tuple[str, ...]]:
    ties = weights.ties
    rows: list[tuple[str, ...]] = [
        (name, str(stored.shape), stored.dtype, f"tied to {ties[name]}" if name in ties else "")
        for name, stored in weights.tensors.items()
    ]
    rows += [(name, "no shape yet", "", "") for name in weights.unshaped]
    return rows + [(name, "no array", "", "") for name in weights.objects]


def _table(rows: Sequence[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
