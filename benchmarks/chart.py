"""Draws the race: a panel for each workload, a bar for each contestant."""

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.workloads import WORKLOADS

_OURS, _SAFE, _UNSAFE = "#2563eb", "#94a3b8", "#f87171"


def draw(scores, path):
    contestants = list(dict.fromkeys(who for who, _ in scores))[::-1]
    workloads = list(dict.fromkeys(what for _, what in scores))
    names = [who.replace("`", "") for who in contestants]
    rows = (len(workloads) + 1) // 2
    figure = Figure(figsize=(10, 2.1 * rows + 0.4), layout="constrained")
    for axes, what in zip(figure.subplots(rows, 2, sharey=True).flat, workloads, strict=False):
        row = [scores[who, what] for who in contestants]
        colours = [
            _UNSAFE if score.faults else _OURS if who.startswith("toolsched") else _SAFE
            for who, score in zip(contestants, row, strict=True)
        ]
        bars = axes.barh(names, [score.ms for score in row], color=colours)
        labels = [", ".join([f"{score.ms:,.0f}", *sorted(score.faults)]) for score in row]
        axes.bar_label(bars, labels, padding=3, fontsize=9)
        axes.set_title(f"{what}: {WORKLOADS[what].title}", loc="left", fontsize=10, weight="bold")
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Median ms for one turn. Red is unsafe.", fontsize=10)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "toolsched"}):
        figure.savefig(path, metadata={"Date": None} if str(path).endswith(".svg") else None)
