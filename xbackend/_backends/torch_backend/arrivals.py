"""Which parameters a backward pass under DDP has reached, without a hook on each of them.

A hook costs some microseconds in every step. The gradient tells nearly as much, since DDP replaces
or rescales it on arrival. The exception is a parameter that is reached with no gradient, as a
custom Function may do. The graph tells that case when it first occurs, so hooks stay only on the
parameters that have ever gone without a gradient, or that a reentrant checkpoint hides from it.
"""

import functools
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from xbackend._backends.torch_backend.gradients import gradient_of


def _note(noted: set[int], index: int, gradients: Any) -> None:
    """It is no method, because a node of the graph must hold nothing that holds the node."""
    noted.add(index)


def _nodes_under(roots: Sequence[torch.Tensor]) -> Collection[Any]:
    found, pending = set(), [get_gradient_edge(root).node for root in roots]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return found


class Arrivals:
    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = parameters
        # Hooks on the graph's nodes leave nothing on the user's parameters.
        self._nodes = [get_gradient_edge(each).node for each in parameters]
        self._noted: set[int] = set()
        self._hooks = {index: self._hook(index) for index in range(len(parameters))}
        self._is_first_pass = True

    def _hook(self, index: int) -> Any:
        return self._nodes[index].register_prehook(functools.partial(_note, self._noted, index))

    def before_backward(self) -> None:
        self._noted.clear()
        self._before = list(map(gradient_of, self._parameters))
        self._versions = {
            index: each._version for index, each in enumerate(self._before) if each is not None
        }

    def after_backward(self, roots: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
        """The parameters that got no gradient from `roots`, and those that were never reached."""
        before, self._before = self._before, []
        are_same = map(operator.is_, before, map(gradient_of, self._parameters))
        unchanged = [
            index
            for index in itertools.compress(itertools.count(), are_same)
            if before[index] is None or before[index]._version == self._versions[index]
        ]
        if roots:  # A share with no data says nothing about the model.
            self._move_hooks({index for index in unchanged if before[index] is None}, roots)
        return unchanged, [index for index in unchanged if index not in self._noted]

    def _move_hooks(self, without: set[int], roots: Sequence[torch.Tensor]) -> None:
        if self._is_first_pass:
            self._is_first_pass, visible = False, _nodes_under(roots)
            for index in self._hooks.keys() - without:
                if self._nodes[index] in visible:
                    self._hooks.pop(index).remove()
        elif unhooked := without - self._hooks.keys():
            visible = _nodes_under(roots)
            self._noted.update(index for index in unhooked if self._nodes[index] in visible)
            self._hooks.update({index: self._hook(index) for index in unhooked})

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
