"""Runs the benchmarks one after another, then writes their table and the README's chart.

    run.py DATA [SCRIPT | SCRIPT.PART | gpu]...

docs/speed.md says what DATA holds. BENCH_SMOKE=1 only shows that each part runs.
"""

import subprocess
import sys

import results
from harness import HERE, PEERS, SMOKE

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
    results.FOLDER.mkdir(exist_ok=True)
    table = results.FOLDER / "table.md"
    table.write_text(results.table(sorted(results.FOLDER.glob("*.json"))))
    print(f"wrote {table}")
    if (curves := results.FOLDER / "classify.quality.json").exists():
        chart = (results.FOLDER if SMOKE else HERE.parent / "docs") / "speed.svg"
        subprocess.run([PEERS, HERE / "chart.py", curves, chart], check=True)
        print(f"wrote {chart}")
    return failed


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if failed := run(*sys.argv[1:]):
        sys.exit(f"these failed: {', '.join(failed)}")
