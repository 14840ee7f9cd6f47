"""Plans the load of a checkpoint's weights into a model. Planning changes nothing.

A load is staged and checked whole, and then written. What the model's load hooks can reach instead
goes through `load_state_dict` inside the transaction, and is checked afterwards.
"""

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from xbackend._checkpoints import capture, differences
from xbackend._checkpoints.contents import Checkpoint, Stored, Weights, is_stored
from xbackend._checkpoints.convert.conversion import translate
from xbackend._checkpoints.convert.layouts import Transform
from xbackend._checkpoints.convert.numbering import Numbering
from xbackend._checkpoints.convert.renaming import Renamer, rules_of
from xbackend._checkpoints.transaction import Transaction
from xbackend._core import registry
from xbackend._core.devices import CPU
from xbackend._core.protocols import HostArray, Model
from xbackend._core.protocols.checkpoints import LoadHooks
from xbackend._params import names
from xbackend._params.staging import LoadReport, StagedLoad


class WeightsPlan:
    """A checked load of a file's weights into one model, which is not yet applied.

    `source` is the file's state under the model's paths, and `keys` has the file's key for each of
    those names. `differences` lists the settings that differ between the file and the model.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: str,
        model: Model,
        *,
        strict: bool,
        only: str | Iterable[str] | None,
        rename: Mapping[str, str] | None,
    ) -> None:
        self.backend, self.model, self._strict = backend, model, strict
        self._only = None if only is None else names.as_prefixes(only)
        self._layers = registry.lookup(backend).layers
        self._target = target = capture.weights_of(backend, model)
        self._renaming = "pass rename={'prefix in the file': 'prefix in the model'}"
        if len(paths := checkpoint.state_dict_paths) > 1:
            self._renaming += f" (the file has state dicts at {names.listing(paths)})"

        stored = checkpoint.pick(rules_of(rename)) or checkpoint.weights
        self.staged = staged = StagedLoad(backend, model, self._only, target.objects)
        lists = self._layers.link_orders(model) if stored.links_only else {}
        orders, doubts = Numbering(stored, target, rename, staged).choose(lists)
        self.source, self.keys = Renamer(stored, target, rename, orders).weights()
        self.translation = translate(self.source, target, staged.wanted)
        self.translation.refusals |= doubts

        hooks, wanted_layers = self._layers.load_hooks(model), names.by_layer(staged.wanted)
        hooked = hooks.paths if hooks else []
        self._hooked = {path for path in hooked if path in wanted_layers or staged.selects(path)}
        self._hooks = hooks if self._hooked else None
        self._optional = set() if self.source.layers else _batch_counts(target)
        arrays = self._match()
        crosses = self.translation.crosses
        found = differences.of_weights(self.source, target, arrays, crosses, self._hooked)
        self.differences = staged.differences = [*found, *self.translation.ambiguities]
        # Names and shapes are checked before any read, as far as no hook can change them.
        self._check()
        for_hooks = {}
        for name in arrays:
            if self._hooks and name not in self._hooks.out_of_reach:
                for_hooks[name] = self._build(name)
            else:
                # The shards of a large model are read twice, so as not to be in memory together.
                again = functools.partial(self._build, name) if checkpoint.is_sharded else None
                staged.add(name, self._build(name), again)
        values = collections.ChainMap(for_hooks, staged.arrays)  # type: ignore[arg-type]
        self.differences += differences.of_padding_rows(target, values) if crosses else ()
        self._check()
        self._given = self._state_for_hooks(for_hooks) if self._hooks else {}

    @property
    def shapes_layers(self) -> bool:
        """Whether `apply_arrays` gives a lazy layer its shape."""
        return not self.staged.unshaped.isdisjoint(self.staged.arrays)

    def file_keys(self, name: str) -> list[str]:
        """The file's keys from which the model's `name` is made."""
        transform = self.translation.transforms.get(name)
        return [self.keys[source] for source in transform.sources] if transform else []

    def load_layers(self, transaction: Transaction) -> LoadReport:
        """The part of the load in which the layers' own code runs, and may refuse."""
        owners = self._layers.object_owners(self.model)
        if self._hooks is None:
            for name, value in self.staged.objects.items():
                transaction.load(name, owners[name], value, in_place=True)
            return self._report(self.staged, self._unmatched())
        transaction.protect("the model", self._hooks)
        for name, owner in owners.items():
            transaction.protect(name, owner, in_place=True)
        with transaction.loading("the model"):
            return self._load_through(self._hooks)

    def apply_arrays(self) -> None:
        """The rest of the load, which cannot be refused."""
        registry.lookup(self.backend).models.assign(self.model, self.staged.arrays)

    def _check(self) -> None:
        if self._hooks:
            self.staged.refuse_clashes()
            self.staged.raise_problems()
        else:
            self._report(self.staged, self._unmatched())

    def _match(self) -> list[str]:
        """Stage all that needs no array to be read, and return the names that get an array."""
        staged, source, arrays = self.staged, self.source, []
        for name in staged.wanted:
            transform = self.translation.transforms.get(name)
            if name in self.translation.refusals:
                staged.refuse(name, self.translation.refusals[name], "layers")
            elif transform is None:
                continue
            elif name in self._target.objects:
                staged.objects[name] = self._object(name, *transform.sources)
            elif all(key in source.tensors for key in transform.sources):
                arrays.append(name)
                self._check_shape(name)
            elif any(key in source.objects for key in transform.sources):
                if staged.takes_anything(name):
                    staged.objects[name] = self._object(name, *transform.sources)
                else:
                    staged.refuse(name, f"{name}: an array in the model, but not in the state")
            elif name in staged.unshaped:
                self._optional.add(name)
        return arrays

    def _check_shape(self, name: str) -> None:
        staged, transform = self.staged, self.translation.transforms[name]
        parts = {key: self.source.tensors[key].shape for key in transform.sources}
        if (shape := transform.shape_from(parts)) is None:
            given = ", ".join(f"{key} {part}" for key, part in parts.items())
            why = f"{staged.shape(name)} in the model, which {given} cannot make"
            staged.refuse(name, f"{name}: {why}", "shapes")
        elif name in staged.unshaped or self._hooked.isdisjoint(names.parents(name)):
            staged.expect(name, shape)  # Otherwise, a hook may yet change either shape.

    def _object(self, name: str, key: str) -> Any:
        if key not in self.source.tensors:
            return capture.live_tree(self.source.objects.get(key), self.backend)
        # A format that has only arrays keeps a list or a number as one.
        values = self.source.tensors[key].read()
        return values if is_stored(self._target.objects.get(name)) else values.tolist()

    def _build(self, name: str) -> HostArray:
        transform = self.translation.transforms[name]
        parts = [self.source.tensors[key] for key in transform.sources]
        if not self.translation.crosses and parts[0].dtype == self.staged.dtype(name):
            return parts[0].fetch()  # This spares bfloat16 the way through float32.
        return np.asarray(transform.build(*(part.read() for part in parts)))

    def _unmatched(self) -> dict[str, str]:
        """Each key of the file that the model does not use, with its name without wrappers."""
        settled = {*self.translation.used, *self.source.unshaped}
        return {key: name for name, key in self.keys.items() if name not in settled}

    def _report(
        self, staged: StagedLoad, unmatched: Mapping[str, str], lacking: Iterable[str] = ()
    ) -> LoadReport:
        return staged.report(
            self.keys.values(),
            unmatched,
            optional=self._optional,
            strict=self._strict,
            renaming=self._renaming,
            lacking=lacking,
        )

    def _state_for_hooks(self, values: Mapping[str, HostArray]) -> dict[str, Any]:
        """The matched values by the model's names, and the file's other entries by their own."""
        source, convert = self.source, registry.lookup(self.backend).arrays.convert

        def tensor(array: HostArray, origins: Iterable[Stored]) -> Any:
            dtypes = {each.dtype for each in origins}
            return convert(array, CPU, "bfloat16" if dtypes == {"bfloat16"} else None)

        def others() -> Iterator[tuple[str, Any]]:
            for name in filter(self.staged.selects, self._unmatched().values()):
                if stored := source.tensors.get(name):
                    yield name, tensor(stored.read(), [stored])
                else:
                    yield name, capture.live_tree(source.objects[name], self.backend)

        transforms = self.translation.transforms
        state = {
            name: tensor(array, (source.tensors[key] for key in transforms[name].sources))
            for name, array in values.items()
        }
        return {**state, **self.staged.objects, **dict(others())}

    def _load_through(self, hooks: LoadHooks) -> LoadReport:
        source, translation = self.source, self.translation
        is_foreign = source.backend not in (None, self.backend)
        # A hook may know the file's spelling of a name, so it gets the first try.
        respelt = () if is_foreign else translation.respelt
        done = hooks.load(
            self._given,
            as_held=bool(source.layers) or is_foreign,
            metadata=source.metadata,
            spellings={x: translation.transforms[x].sources[0].rpartition(".")[2] for x in respelt},
        )
        # The hooks may have resized or replaced arrays, so the checks start afresh.
        staged = StagedLoad(self.backend, self.model, self._only, self._target.objects)
        for name in staged.wanted:
            if name in done.arrays:
                staged.add(name, done.arrays[name])
            elif name in self.staged.arrays or not (name in done.absent or name in done.missing):
                staged.expect(name, None)  # It is staged, or the layer's own code took care of it.
        if done.error:
            staged.raise_problems()
            raise done.error
        # An optimizer's moments and a moving average follow an array that a hook has renamed.
        translation.transforms |= {
            name: translation.transforms.get(old, Transform((old,)))
            for name, old in done.renamed.items()
        }
        self._optional |= done.absent - done.missing
        unmatched = {self.keys.get(name, name): name for name in done.unexpected}
        return self._report(staged, unmatched, sorted(done.missing.difference(staged.names)))


def _batch_counts(target: Weights) -> set[str]:
    """PyTorch's BatchNorm has not always counted its batches, and loads files without the count."""
    paths = [path for path, layer in target.layers.items() if layer["kind"] == "batch_norm"]
    counts = {names.join(path, "num_batches_tracked") for path in paths}
    return {name for name in target.tensors if names.neutral(name) in counts}
