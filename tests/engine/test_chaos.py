import subprocess
import sys
from pathlib import Path


def test_random_kills_on_one_rank_and_two_change_nothing():
    script = Path(__file__).parents[2] / "benchmarks/chaos.py"
    ended = subprocess.run([sys.executable, script, "--kills=4"], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("'kills': 4") == 2
