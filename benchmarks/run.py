"""Runs the benchmarks one after another, then writes their table and the README's chart.

    run.py DATA [SCRIPT | SCRIPT.PART]...
    run.py gpu

docs/speed.md says what DATA holds. BENCH_CONTINUE=1 skips the parts that have a result from the
same kind of machine. BENCH_SMOKE=1 only shows that each part runs.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import results
from harness import HERE, PEERS, results_folder

USUAL = ["engine", "classify", "heads", "trust", "scale", "multitask", "privacy", "vlm", "gan_step"]
USUAL += ["gan", "anonymize", "anonymize_video", "operators", "tables", "serve", "distil"]
USUAL += ["garden", "routines", "vlm_preferences", "vlm_adapters", "vlm_scale", "vlm_audio"]
ON_A_GPU = ["gpu.resnet", "gpu.lora", "gpu.private", "gpu.gan", "gpu.operator"]


def run(data: str, *chosen: str) -> list[str]:
    """Returns the names of those that failed."""
    failed = []
    for name in chosen or USUAL:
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
    with tempfile.TemporaryDirectory() as scratch:  # for the data that the GPU's parts draw
        arguments = [scratch, *ON_A_GPU] if sys.argv[1:] == ["gpu"] else sys.argv[1:]
        if not arguments or not Path(arguments[0]).is_dir():
            sys.exit(__doc__)
        failed = run(*arguments)
    if failed:
        sys.exit(f"these failed: {', '.join(failed)}")
