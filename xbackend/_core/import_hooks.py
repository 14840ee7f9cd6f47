"""Acts on a module when it is imported, without importing it: calls back, or edits its source."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any


def find_spec_after(
    finder: MetaPathFinder, name: str, path: Sequence[str] | None
) -> ModuleSpec | None:
    """Ask the finders behind `finder`, so that several hooks can stack."""
    for other in sys.meta_path[sys.meta_path.index(finder) + 1 :]:
        if hasattr(other, "find_spec") and (spec := other.find_spec(name, path)) is not None:
            return spec
    return None


class NotifyingLoader(Loader):
    """Loads as the spec's own loader does, and then calls back."""

    def __init__(self, loader: Any, callback: Callable[[], None]) -> None:
        self._loader = loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback()


class _Watcher(MetaPathFinder):
    def __init__(self) -> None:
        self.callbacks: dict[str, dict[str, Callable[[], None]]] = {}  # by module, then by purpose

    def _notify(self, name: str) -> None:
        # A finder behind this one may have asked all of them again, and so wrapped a loader twice.
        for callback in self.callbacks.pop(name, {}).values():
            callback()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        spec = find_spec_after(self, name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = NotifyingLoader(spec.loader, lambda: self._notify(name))
        return spec


_watcher = _Watcher()


def when_imported(name: str, callback: Callable[[], None], purpose: str = "") -> None:
    """Call back now if `name` is imported, else when it is. Replaces one of the same `purpose`."""
    if sys.modules.get(name) is not None:
        callback()
        return
    _watcher.callbacks.setdefault(name, {})[purpose] = callback
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


class _Editor(MetaPathFinder):
    def __init__(self) -> None:
        self.edits: dict[str, Sequence[tuple[str, str]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.edits:
            return None
        spec = find_spec_after(self, name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _EditingLoader(name, spec.origin)
        return spec


_editor = _Editor()


def edited(module: str, source: str) -> str:
    for old, new in _editor.edits.get(module, ()):
        source = source.replace(old, new)
    return source


class _EditingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # This bypasses the bytecode cache, which holds the unedited module.
        source = edited(fullname, self.get_source(fullname) or "")
        return compile(source, self.path, "exec", dont_inherit=True)


def edit_on_import(edits: Mapping[str, Sequence[tuple[str, str]]]) -> None:
    """Apply each module's (old, new) pairs in memory. Keep the line count, for tracebacks."""
    _editor.edits.update(edits)
    if _editor not in sys.meta_path:
        # It replaces the loader, so it goes behind the watcher, which wraps one.
        behind = sys.meta_path.index(_watcher) + 1 if _watcher in sys.meta_path else 0
        sys.meta_path.insert(behind, _editor)
