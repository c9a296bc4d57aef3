"""The README's chart."""

import matplotlib
from matplotlib.figure import Figure

OURS, THEIRS = "#0b6e99", "#a9b4bb"


def draw(records, path):
    names = sorted(records, key=lambda name: -records[name]["step_s"])
    figure = Figure(figsize=(8, 0.3 * len(names) + 1), layout="constrained")
    figure.suptitle("Llama 12.6M on four CPU ranks in two blocks, 200 Mbit/s apart", fontsize=11)
    panels = ("step_s", 1, "{:.2f}", "Seconds a step"), ("uplink_bytes", 1e6, "{:.0f}", "MB across")
    colors = [OURS if name.startswith("Skerry") else THEIRS for name in names]
    all_axes = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    for axes, (key, unit, label, title) in zip(all_axes, panels, strict=True):
        bars = axes.barh(names, [records[name][key] / unit for name in names], color=colors)
        axes.bar_label(bars, fmt=label, padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=[], xmargin=0.18, ymargin=0.01)
        axes.tick_params(left=False)
        axes.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "skerry"}):
        figure.savefig(path, metadata={"Date": None})
