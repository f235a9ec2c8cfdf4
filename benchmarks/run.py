"""Runs the benchmarks one after another, then writes their table and the README's chart.

    run.py DATA [SCRIPT | SCRIPT.PART | gpu]...

docs/speed.md says what DATA holds. BENCH_SMOKE=1 only shows that each part runs.
"""

import subprocess
import sys
from pathlib import Path

import results
from harness import HERE, PEERS, results_folder

USUAL = ["engine", "classify", "scale", "multitask", "privacy", "vlm", "gan_step"]
USUAL += ["gan", "anonymize", "operators"]
ON_A_GPU = ["gpu", "operators.step", "classify.quality", "vlm", "gan_step"]


def run(data: str, *chosen: str) -> list[str]:
    """Returns the names of those that failed."""
    failed = []
    for name in ON_A_GPU if chosen == ("gpu",) else chosen or USUAL:
        script, *part = name.split(".")
        if subprocess.run([sys.executable, HERE / f"{script}.py", data, *part]).returncode:
            failed.append(name)
    folder = results_folder()
    table = folder / "table.md"
    table.write_text(results.table(sorted(folder.glob("*.json"))))
    print(f"wrote {table}")
    if (curves := folder / "classify.quality.json").exists():
        chart = (HERE.parent / "docs" if folder.name == "cpu" else folder) / "speed.svg"
        subprocess.run([PEERS, HERE / "chart.py", curves, chart], check=True)
        print(f"wrote {chart}")
    return failed


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    if failed := run(*sys.argv[1:]):
        sys.exit(f"these failed: {', '.join(failed)}")
