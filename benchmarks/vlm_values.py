"""Runs LLaMA-Factory and TRL on tiny cases, for tests/dialects/test_originals.py to compare with.

make .venv/llamafactory/.ready .venv/trl/.ready && .venv/bin/python benchmarks/vlm_values.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import HERE, peer
from vlm import NO_TELEMETRY

TESTS = HERE.resolve().parent / "tests"
sys.path.insert(0, str(TESTS / "helpers"))

import original_cases  # noqa: E402

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        original_cases.write(Path(folder))
        settings = [*NO_TELEMETRY, "HF_HUB_OFFLINE=1", f"HF_DATASETS_CACHE={folder}/cache"]
        for name in ("llamafactory", "trl"):
            command = [*peer(f"values_{name}.py", name), TESTS / f"dialects/expected/{name}.json"]
            environment = [*settings, f"PYTHONPATH={TESTS / 'helpers'}"]
            subprocess.run(list(map(str, environment + command)), cwd=folder, check=True)
