"""Draws the timings, one panel for each task."""

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(results, path):
    rows = -(-len(results) // 2)
    figure = Figure(figsize=(10, 1.45 * rows + 0.3), layout="constrained")
    panels = figure.subplots(rows, 2, squeeze=False).ravel()
    for axes in panels[len(results) :]:
        axes.remove()
    for axes, (title, timings) in zip(panels, results.items()):
        medians = [timing.median * 1e3 for timing in timings.values()]
        spread = [
            [(t.median - t.low) * 1e3 for t in timings.values()],
            [(t.high - t.median) * 1e3 for t in timings.values()],
        ]
        colours = ["#1f6feb" if name == "graphser" else "#afb8c1" for name in timings]
        bars = axes.barh(list(timings), medians, xerr=spread, color=colours, height=0.7, error_kw={"lw": 0.8})
        axes.bar_label(bars, [f"{ms:,.0f} ms" if ms >= 10 else f"{ms:.2f} ms" for ms in medians], padding=4)
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.set(xticks=[], xlim=(0, 1.25 * max(t.high for t in timings.values()) * 1e3), ylim=(3.5, -0.5))
        axes.spines[["top", "right", "bottom", "left"]].set_visible(False)
        axes.tick_params(left=False)
    with rc_context({"svg.hashsalt": "graphser"}):
        figure.savefig(path, dpi=110)
