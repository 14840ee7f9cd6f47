"""Only the loss, under Lightning, Accelerate, the transformers Trainer and FSDP, on two ranks."""

import subprocess
import sys
from pathlib import Path

import pytest
from processes import LOOPBACK, environment, free_port

pytestmark = [pytest.mark.pytorch, pytest.mark.timeout(900)]

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# bfloat16 has 8 bits, so the two gradients' last digits can round the weights apart by this much.
FULL, HALF = 1e-5, 2**-8


@pytest.mark.parametrize(
    ("trainer", "precision", "tolerance"),
    [
        ("lightning", "32-true", FULL),
        ("lightning", "bf16-mixed", HALF),
        ("accelerate", "no", FULL),
        ("accelerate", "bf16", HALF),
        ("transformers", "float32", FULL),
        ("transformers", "bfloat16", HALF),
        ("fsdp", "float32", FULL),
        ("fsdp", "bfloat16", HALF),
    ],
)
def test_the_steps_are_those_of_pytorchs_loss(tmp_path, trainer, precision, tolerance):
    import torch

    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    script = Path(__file__).with_name("other_trainers.py"), trainer, tmp_path, precision
    subprocess.run(
        [sys.executable, *torchrun, f"--master-port={free_port()}", *script],
        cwd=tmp_path,
        env=environment(**LOOPBACK, **OFFLINE),
        check=True,
    )
    for rank in range(2):
        (expected, expected_change), (losses, change) = torch.load(tmp_path / f"{rank}.pt")
        assert len(losses) == 6
        assert losses == pytest.approx(expected, rel=tolerance)
        assert (change - expected_change).norm() < tolerance * expected_change.norm()
