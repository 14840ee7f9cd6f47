"""Keeps a converged model's gradient exact on its way back through the user's `log_softmax`.

The true gradient of a confident frame's best class is nearly -1. The softmax's backward pass adds a
number near 1 to it, and the rounding of that sum can exceed the frame's whole gradient. Whatever
comes in, that pass's result should sum to 0 over a frame. So the sum that it has is rounding,
and taking that off the classes, in proportion to their softmax, changes nothing else.
"""

import functools
from typing import Any

import torch

_REACH = 6  # operations between the softmax and the loss, such as a transpose, a copy or a prior


def correct_rounding(scores: torch.Tensor) -> None:
    """Hook the `log_softmax` that the scores come from, if there is one."""
    node: Any = scores.grad_fn
    for _ in range(_REACH + 1):
        if node is None:
            return
        if node.name() == "LogSoftmaxBackward0":
            axis = (node._saved_dim + 2**63) % 2**64 - 2**63  # PyTorch reports -1 as 2**64 - 1
            node.register_hook(functools.partial(_make_sums_zero, axis))
            return
        node = next((source for source, _ in node.next_functions if source is not None), None)


def _make_sums_zero(axis: int, results: tuple[Any], given: tuple[Any]) -> None:
    (result,), (incoming,) = results, given
    if result is None:
        return
    # The pass gave incoming - softmax * total, so the softmax is (incoming - result) / total.
    share = result.detach().sum(axis, keepdim=True) / incoming.detach().sum(axis, keepdim=True)
    # A large share or NaN means that the total is about 0, and then nothing large was subtracted.
    share = torch.where(share.abs() < 1e-3, -share, 0)
    result.lerp_(incoming.to(result.dtype), share.to(result.dtype))
