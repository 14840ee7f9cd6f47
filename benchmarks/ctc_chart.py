"""Draws the times of the CTC benchmark."""

from matplotlib.figure import Figure

COLOURS = ["#0b5cad", "#5aa2e8", "#c8553d", "#e9a23b", "#7a7a7a"]


def draw(rows, names, path):
    """One panel per shape, each on its own linear scale."""
    figure = Figure(figsize=(8, 1.35 * len(rows) + 0.5), layout="constrained")
    figure.suptitle("CTC loss and gradient on the CPU, in ms (shorter is faster)")
    for axes, (shape, times) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        values = [times[name] for name in names]
        bars = axes.barh(names, values, color=COLOURS[: len(names)])
        axes.bar_label(
            bars,
            [f"{each:.3g}" if each < 1000 else f"{each:.0f}" for each in values],
            padding=3,
            fontsize=9,
        )
        axes.set_title(f"B, T, L, V = {shape}", loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.08 * max(values)))
        axes.tick_params(labelsize=9, length=0)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
