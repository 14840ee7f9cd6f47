"""The result of `check_split`, and its wording."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

from xbackend._training.split_check.bench import Bench, Share
from xbackend._training.split_check.causes import MANY_TRIALS, MOST_ROUNDING, Diagnosis, Finding

_WIDTH = 88
_SHARES = "Pass shares=N to the Updater, which then splits alike on any devices."
_EXPLANATIONS = {
    "random draws": (
        "Each share draws its own random numbers, and this result depends on them.",
        _SHARES,
    ),
    "batch statistics": (
        "What an example gives there depends on the other examples of its share.",
        _SHARES,
    ),
    "padding": (
        "The result depends on how far an example is padded, and a share is padded less than the "
        "whole batch.",
        f"{_SHARES} Or mask the padded frames there.",
    ),
    "the loss's weights": (
        "The loss is not a mean over the count by which its share is weighed.",
        "For a mean over tokens or frames, return Loss(value, weight=their number). For terms "
        "with different counts, return Loss({name: mean, ...}) and pass counts=. Turn a sum "
        "into a mean. No weight helps a loss that compares the examples with one another.",
    ),
}


@dataclass(frozen=True)
class SplitCheck:
    """What `check_split` found. It is true if the gradients agree, and prints as a report.

    Attributes:
        ok: Whether the split batch has the gradient of the whole one, but for rounding.
        difference: The norm of the difference of the two gradients, over the whole batch's norm.
        layer: The path of the first layer at fault, which is empty for the model's own `forward`.
            None if `ok`, or if the first fault is in `collate`, in `loss_fn` or in another method
            of the model that `loss_fn` calls.
        cause: "random draws", "batch statistics", "padding" or "the loss's weights". Several are
            joined by commas, in the order of the forward pass. None if `ok`, and "unknown" if no
            experiment finds one.

    Example:
        >>> import numpy as np, torch, xbackend as xb
        >>> def loss_fn(model, x):
        ...     return model(x).square().mean()
        >>> examples = list(np.eye(4, dtype=np.float32))
        >>> result = xb.check_split(torch.nn.Linear(4, 1), loss_fn, examples, collate=np.stack)
        >>> result.ok, result.layer, result.cause
        (True, None, None)
    """

    ok: bool
    difference: float
    layer: str | None
    cause: str | None
    _text: str = field(default="", repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self._text


def _amount(difference: float) -> str:
    return f"{difference:.1%}" if 1e-3 <= difference < 10 else f"{difference:.1e}"


def _place(finding: Finding, bench: Bench) -> str:
    if finding.layer is None:
        if finding.cause == "the loss's weights":
            return "loss_fn"
        # Only calls of layers are observed, so a method such as `encode` looks like `loss_fn`.
        functions = "collate, loss_fn" if finding.site else "loss_fn"
        return f"{functions} or a model's method other than forward"
    kind = type(bench.backend.probing.layers(bench.model)[finding.layer]).__name__
    return f"{finding.layer or 'the model itself'} ({kind})"


def _explanation(finding: Finding, bench: Bench) -> tuple[str, str]:
    """What happens, and the fix."""
    what, fix = _EXPLANATIONS[finding.cause]
    probing = bench.backend.probing
    layer = None if finding.layer is None else probing.layers(bench.model)[finding.layer]
    if finding.cause == "batch statistics" and probing.is_batch_norm(layer):
        fix += " Without it the Updater synchronises BatchNorm, in which padded frames still count."
    return what, fix


def _fill(text: str, first: str = "", rest: str = "") -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False
    )


def _paragraph(number: int, finding: Finding, bench: Bench) -> str:
    what, fix = _explanation(finding, bench)
    if finding.others:
        what += f" The same goes for {', '.join(finding.others)}."
    title = f"{number}. {finding.cause.capitalize()}, in {_place(finding, bench)}"
    return "\n".join([title, _fill(what, "   ", "   "), _fill(fix, "   Fix: ", "   ")])


def _notes(diagnosis: Diagnosis, bench: Bench, is_ok: bool) -> list[str]:
    notes = []
    if obstacle := diagnosis.obstacle:
        notes.append(
            f"The {obstacle.cause} in {_place(obstacle, bench)} may hide further causes. Take "
            "them out, and check again."
        )
    if diagnosis.failure:
        notes.append(
            "There may be further causes, since an experiment on a few repeated examples failed "
            f"with {diagnosis.failure!r}."
        )
    if diagnosis.has_idle_draws and is_ok:
        notes.append(f"Random numbers are drawn, but changed nothing in {MANY_TRIALS} trials.")
    if not bench.backend.probing.is_training(bench.model):
        notes.append(
            "The model is in evaluation mode, which hides dropout and BatchNorm. Check it in the "
            "mode that it trains in."
        )
    return notes


def conclude(
    bench: Bench, shares: Sequence[Share], diagnosis: Diagnosis, difference: float
) -> SplitCheck:
    findings, limits = diagnosis.findings, diagnosis.limits
    is_small = difference <= min(limits.doubt, MOST_ROUNDING)
    is_ok = is_small and not findings
    sizes = [len(share) for share in shares]
    split = " + ".join(map(str, sizes)) if len(sizes) <= 8 else f"{len(sizes)} shares"
    verdict = (
        "does not change the gradient: the two agree to" if is_ok else "changes the gradient by"
    )
    headline = f"Splitting {sum(sizes)} examples into {split} {verdict} {_amount(difference)}."
    notes = _notes(diagnosis, bench, is_ok)
    if not findings and difference > limits.gradient:
        notes.append(
            "No experiment finds a cause, and rounding the weights another way moves the gradient "
            f"by {_amount(diagnosis.noise)}. Check with everything in float64 to be sure."
        )
    paragraphs = [_paragraph(at, each, bench) for at, each in enumerate(findings, 1)]
    text = "\n\n".join([_fill(headline), *paragraphs, *map(_fill, notes)])
    cause = None if is_ok else ", ".join(each.cause for each in findings) or "unknown"
    return SplitCheck(is_ok, difference, findings[0].layer if findings else None, cause, text)
