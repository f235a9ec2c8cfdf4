"""Two ranks that talk over NCCL, on one GPU.

NCCL refuses two ranks of a machine on the same GPU, so each poses as a machine of its own, and
they talk through the loopback interface.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import every_task
import pytest
import standin_cuda
from children import KEY, free_port
from every_task import anonymize, classify, multitask, operator, private, vlm
from runs_helpers import assert_close, info

import modelyard
from modelyard.engine.device.hardware import without_tf32

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(standin_cuda.installed(), reason="the stand-in has no collectives"),
]
RANK = f"""
import os, secrets, sys, modelyard
from modelyard.engine.device.hardware import without_tf32
secrets.token_bytes = lambda count: {KEY!r}[:count]
for folder in sys.argv[1:]:
    os.chdir(folder)
    with without_tf32():
        modelyard.train("config.json", "two")
"""
FSDP, DDP = {"type": "fsdp"}, {"type": "ddp"}
SHARED_STATISTICS = {"sync_batchnorm": True}


def train_on_two_ranks(folders):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, *folders],
            env=os.environ | shared | {"RANK": rank, "NCCL_HOSTID": f"machine-{rank}"},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize(
    "cases",
    [
        [(classify, DDP | SHARED_STATISTICS), (private, DDP), (anonymize, DDP)],
        [
            (vlm, FSDP),
            (operator, FSDP | {"cpu_offload": True}),
            (multitask, FSDP | SHARED_STATISTICS),
        ],
    ],
    ids=["ddp", "fsdp"],
)
def test_two_ranks_equal_one(cases, tmp_path, monkeypatch):
    """The tasks share a pair of processes, which take long to start."""
    monkeypatch.setattr("secrets.token_bytes", lambda count: KEY[:count])
    for task, parallel in cases:
        (folder := tmp_path / task.__name__).mkdir()
        monkeypatch.chdir(folder)
        runtime = {"device": "cuda", "precision": "fp32", "parallel": parallel}
        config = every_task.config(task, runtime=runtime, train={"batch_size": 8})
        Path("config.json").write_text(json.dumps(config))
        with without_tf32():
            modelyard.train("config.json", "one")
    train_on_two_ranks(folders := [tmp_path / task.__name__ for task, _ in cases])
    for folder in folders:
        assert info(folder / "two")["hardware"]["processes"] == 2
        assert_close(folder / "two", folder / "one", 2e-3)
