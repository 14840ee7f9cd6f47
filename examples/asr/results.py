"""The files that a run leaves: hypotheses, word times, the log and the learning curve."""

import json
import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Record = dict[str, Any]


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None


def write_hypotheses(path: Path, hypotheses: dict[str, str]) -> None:
    lines = (f"{name} {hypotheses[name]}".rstrip() + "\n" for name in sorted(hypotheses))
    path.write_text("".join(lines), encoding="utf-8")


def write_ctm(path: Path, words: list[tuple[str, float, float, str, float]]) -> None:
    """NIST's CTM format, from each word's recording, start, end, text and confidence."""
    lines = (
        f"{recording} 1 {start:.2f} {end - start:.2f} {text} {confidence:.2f}\n"
        for recording, start, end, text, confidence in sorted(words)
    )
    path.write_text("".join(lines), encoding="utf-8")


def write_log(path: Path, history: list[Record]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in history))


def draw_curve(path: Path, history: list[Record], title: str) -> None:
    def series(key: str) -> tuple[list[int], list[float]]:
        return [each["epoch"] for each in history], [each[key] for each in history]

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    figure.suptitle(title)
    loss, errors = figure.subplots(1, 2)
    loss.plot(*series("train_loss"), ".-", label="train (augmented)")
    loss.plot(*series("test_loss"), ".-", label="test")
    loss.set(xlabel="epoch", ylabel="CTC loss per utterance", yscale="log")
    loss.legend()
    errors.plot(*series("wer_percent"), ".-", color="C1")
    errors.set(xlabel="epoch", ylabel="test WER (%)", ylim=(0, None))
    for axes in (loss, errors):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)
