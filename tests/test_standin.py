"""Runs the GPU tests on the stand-in, which needs a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import standin_cuda


@pytest.mark.skipif(bool(standin_cuda.misfit()), reason=standin_cuda.misfit() or "")
def test_the_gpu_tests_pass_on_the_stand_in(tmp_path, pytestconfig):
    command = [sys.executable, standin_cuda.__file__, "-m", "pytest", "-q", "-m", "gpu"]
    command += [Path(__file__).with_name("gpu"), f"--basetemp={tmp_path}", "-p", "no:cacheprovider"]
    if not pytestconfig.option.slow:  # Other tests there train in fp32 and in bf16.
        command += ["-k", "not train_resume or (fp16 and (classify or vlm or anonymize))"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout.splitlines()[-1] and "no CUDA device" not in done.stdout
