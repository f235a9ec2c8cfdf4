"""Draws accuracy against time: chart.py classify.quality.json PICTURE"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

OURS = iter(["#0b57d0", "#00a3a3"])
THEIRS = iter(["#d55e00", "#a0651d", "#cc79a7", "#7a7a7a", "#b59b00", "#111f68", "#2e7d32"])

plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
rows = [row for row in json.loads(Path(sys.argv[1]).read_text())["rows"] if "curve" in row]
end = 1.03 * max(row["curve"][-1][0] for row in rows)
for row in sorted(rows, key=lambda row: not row["label"].startswith("modelyard")):
    ours = row["label"].startswith("modelyard")
    seconds, accuracies = zip(*((time, 100 * share) for time, share in row["curve"]), strict=True)
    colour, width = (next(OURS), 2.5) if ours else (next(THEIRS), 1.2)
    axes.plot(seconds, accuracies, "o-", color=colour, lw=width, ms=3 + width, label=row["label"])
    axes.plot([seconds[-1], end], [accuracies[-1]] * 2, ":", color=colour, lw=1)
axes.set(xlim=(0, end), ylim=(None, 100), title="Flowers: how soon is the model good?")
axes.set(xlabel="Seconds since the command began", ylabel="Validation accuracy, %")
axes.spines[["top", "right"]].set_visible(False)
axes.grid(alpha=0.25)
axes.legend(loc="lower right", frameon=False, ncols=2, fontsize="small")
figure.savefig(sys.argv[2], metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
