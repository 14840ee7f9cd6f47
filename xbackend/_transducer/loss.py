"""The transducer losses, for every framework and device."""

from collections.abc import Sequence
from typing import Any, Literal

from xbackend._operations import arguments
from xbackend._operations.arguments import Logits
from xbackend._operations.objective import Infeasible, Reduction
from xbackend._transducer import joint
from xbackend._transducer.forward_backward import TRANSDUCER_LOSS
from xbackend._transducer.objective import TransducerArguments


def transducer_loss(
    logits: Logits,
    targets: Any,
    input_lengths: Any = None,
    target_lengths: Any = None,
    *,
    blank: int = 0,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    fastemit: float = 0.0,
    delay_penalty: float = 0.0,
    clamp: float | None = None,
    reduction: Reduction = "batch_mean",
    infeasible: Infeasible = "zero",
    ignore_id: int = -1,
    normalize: bool = True,
) -> Logits:
    """Return the RNN-T or TDT loss: minus the log-probability of all the ways to emit each target.

    Args:
        logits: (B, T, U + 1, V) unnormalised scores, for each frame and each number of labels so
            far: a torch tensor, a Chainer variable, or a NumPy or CuPy array.
        targets: Padded (B, L), a list of B sequences, or flat with `target_lengths`. Like the
            lengths, they may be of any integer type, framework or device.
        input_lengths: (B,) frames of each utterance; all T by default.
        target_lengths: (B,) labels of each target. By default, trailing `ignore_id` is padding.
        blank: The blank's class. A negative one counts from the end of the tokens.
        durations: For TDT, the frames that an arc may advance by. The last len(durations) classes
            score those, with a softmax of their own.
        sigma: For TDT, what is taken from each arc's log-probability.
        fastemit: FastEmit's lambda. The gradient of label arcs is multiplied by 1 plus this, and
            the value stays as it is.
        delay_penalty: As in k2, a label at frame t gains this times ((T - 1) / 2 - t).
        clamp: A bound on each entry of an utterance's gradient of the logits, before the reduction.
        reduction: "none" gives (B,). "sum", "batch_mean" (the sum divided by B) and "token_mean"
            (the sum divided by the number of labels) give a scalar.
        infeasible: For a target that has no path through its frames: "zero" (loss 0 and a warning),
            "inf" (loss inf) or "raise". Its gradient is 0, and it still counts in a mean.
        ignore_id: The value that pads `targets`.
        normalize: If false, there is no softmax, and the scores are the arcs' logarithmic weights.

    Returns:
        The loss, in the logits' framework and on their device, and differentiable once. It is
        float64 for float64 logits, and float32 for the others.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> logits = torch.zeros(1, 2, 2, 2, requires_grad=True)
        >>> loss = xb.transducer_loss(logits, [[1]])  # two paths, of three even choices each
        >>> print(f"{(-loss).exp():.2f}")
        0.25
        >>> loss.backward()
    """
    options = blank, durations, sigma, fastemit, delay_penalty, clamp, reduction, infeasible
    call = TransducerArguments(
        targets, input_lengths, target_lengths, *options, ignore_id, normalize
    )
    return arguments.backend_for(logits).apply(TRANSDUCER_LOSS, (logits,), call)


def joint_transducer_loss(
    encoder: Logits,
    predictor: Logits,
    weight: Any,
    bias: Any,
    targets: Any,
    input_lengths: Any = None,
    target_lengths: Any = None,
    *,
    activation: Literal["tanh", "relu"] = "tanh",
    dropout: float = 0.0,
    blank: int = 0,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    fastemit: float = 0.0,
    delay_penalty: float = 0.0,
    clamp: float | None = None,
    reduction: Reduction = "batch_mean",
    infeasible: Infeasible = "zero",
    ignore_id: int = -1,
    normalize: bool = True,
) -> Logits:
    """Return `transducer_loss` of a joiner's logits, without ever holding them all.

    Those are `activation(encoder[:, :, None] + predictor[:, None]) @ weight.T + bias`. The backward
    pass computes again only the cells that have a gradient, a few percent in a trained model.

    Args:
        encoder: (B, T, H) outputs of the encoder, projected to the joiner's width.
        predictor: (B, U + 1, H) outputs of the prediction network, projected alike.
        weight: (V, H), of the joiner's last layer.
        bias: (V,), or None.
        targets: As in `transducer_loss`, as are the lengths and the options from `blank` on.
        input_lengths: (B,) frames of each utterance; all T by default.
        target_lengths: (B,) labels of each target. By default, trailing `ignore_id` is padding.
        activation: "tanh" or "relu".
        dropout: The share of the activation's outputs that are dropped, by the framework's random
            numbers. It acts in any mode, so pass 0 to evaluate.
        blank: The blank's class. A negative one counts from the end of the tokens.
        durations: For TDT, the frames that an arc may advance by.
        sigma: For TDT, what is taken from each arc's log-probability.
        fastemit: FastEmit's lambda.
        delay_penalty: k2's penalty on late labels.
        clamp: A bound on each entry of an utterance's gradient of the logits.
        reduction: "none", "sum", "batch_mean" or "token_mean".
        infeasible: "zero", "inf" or "raise".
        ignore_id: The value that pads `targets`.
        normalize: If false, there is no softmax.

    Returns:
        The loss, differentiable once with respect to all four arrays.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> encoder, predictor = torch.randn(2, 50, 16), torch.randn(2, 4, 16)
        >>> out = torch.nn.Linear(16, 30)
        >>> targets = [[7, 3, 9], [5]]
        >>> loss = xb.joint_transducer_loss(encoder, predictor, out.weight, out.bias, targets)
        >>> logits = out(torch.tanh(encoder[:, :, None] + predictor[:, None]))
        >>> torch.allclose(loss, xb.transducer_loss(logits, targets))
        True
    """
    operation = joint.WITHOUT_BIAS if bias is None else joint.WITH_BIAS
    inputs = (encoder, predictor, weight, bias)[: len(operation.inputs)]
    backend = arguments.backend_of_all(operation, inputs)
    options = blank, durations, sigma, fastemit, delay_penalty, clamp, reduction, infeasible
    joiner = (
        activation,
        dropout,
        backend.draw_seed() if dropout else None,
        backend.product_dtype(inputs),
    )
    given = targets, input_lengths, target_lengths, *options, ignore_id, normalize, *joiner
    call = TransducerArguments(*given)
    return backend.apply(operation, inputs, call)
