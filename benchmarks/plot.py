"""Plots Headrace's speedup over the fastest peer, from the --json files of `compare` and `width`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

FASTER_COLOR = "#2a7ab0"
SLOWER_COLOR = "#c8553d"


def format_override(name: str, value: object) -> str:
    return Path(str(value)).name if name == "model" else f"{name} {value}"


def read_speedups(results_path: Path) -> dict[str, float]:
    """Return {bar label: speedup} for the rows that have an `x best peer` value."""
    document = json.loads(results_path.read_text())
    override_labels = [format_override(name, value) for name, value in document["options"]["set"]]
    speedups = {}
    for row in document["rows"]:
        if speedup := row.get("x best peer"):
            workload_label = row.get("case") or f"{row['work'].capitalize()}, {row['streams']} at a time"
            _, *server_variants = row["server"].split("+")
            speedups[", ".join([workload_label, *override_labels, *server_variants])] = speedup
    return speedups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="the output file; its suffix selects the format")
    parser.add_argument("results", type=Path, nargs="+", help="the --json files")
    options = parser.parse_args()
    speedups: dict[str, float] = {}
    for results_path in options.results:
        speedups |= read_speedups(results_path)
    figure = Figure(figsize=(9, 0.8 + 0.24 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    colors = [FASTER_COLOR if speedup >= 1 else SLOWER_COLOR for speedup in speedups.values()]
    bars = axes.barh(list(speedups), list(speedups.values()), color=colors)
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="Speedup over the fastest peer", ylim=(len(speedups) - 0.4, -0.6))
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.image, dpi=90)


if __name__ == "__main__":
    main()
