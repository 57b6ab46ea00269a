"""The frontier's picture: a panel for each epsilon and partition, and a line for each method."""

from collections.abc import Sequence
from pathlib import Path

from experiments.common import Row

_TRUSTS_THE_SERVER = ("fresh", "fetchsgd", "true-topk", "smaller MLP, 4 bits", "small CNN, 4 bits")


def plot(path: Path, rows: Sequence[Row], title: str) -> None:
    from matplotlib.figure import Figure

    partitions, epsilons, names = (
        list(dict.fromkeys(row[key] for row in rows)) for key in ("partition", "epsilon", "series")
    )
    figure = Figure(figsize=(5 * len(partitions), 1.2 + 3.2 * len(epsilons)), layout="constrained")
    panels = figure.subplots(len(epsilons), len(partitions), squeeze=False, sharex=True, sharey=True)
    for line, epsilon in zip(panels, sorted(epsilons), strict=True):
        for axes, partition in zip(line, partitions, strict=True):
            for number, name in enumerate(names):
                key = (partition, epsilon, name)
                shown = [row for row in rows if (row["partition"], row["epsilon"], row["series"]) == key]
                x, y = [row["bytes"] / 1e6 for row in shown], [100 * row["test"] for row in shown]
                axes.semilogx(x, y, "o-" if name in _TRUSTS_THE_SERVER else "s--", color=f"C{number}", label=name, ms=4)
                for row, place in zip(shown, zip(x, y, strict=True), strict=True):
                    if name == "fresh":
                        label = "dense" if row["compression"] == 1 else f"{row['compression']}x"
                        axes.annotate(label, place, (0, 5), textcoords="offset points", ha="center", fontsize=7)
            axes.set_title(f"epsilon {epsilon:g}, {partition}", fontsize=10)
            axes.margins(0.1)
            axes.grid(alpha=0.3)
        line[0].set_ylabel("test accuracy, %")
    for axes in panels[-1]:
        axes.set_xlabel("MB a client, up and down")
    figure.suptitle(f"{title}. Dashed: the server is not trusted", fontsize=11)
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=min(len(names), 3))
    figure.savefig(path, dpi=100)
