"""A real kill of a real Hugging Face model's training, in a loop of one's own."""

import signal
import subprocess
import sys
from pathlib import Path

from pretrained import distilgpt2

SCRIPT = Path(__file__).parents[1] / "support" / "torch_distilgpt2.py"


def test_distilgpt2_is_killed_in_mid_window_and_resumes_bit_for_bit(tmp_path):
    command = [sys.executable, SCRIPT, distilgpt2(), tmp_path / "run"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    unbroken, killed, resumed = result.stdout.splitlines()
    assert killed == f"exit {-signal.SIGKILL}"
    assert unbroken.startswith("from 0: ")
    assert resumed == unbroken.replace("from 0", "from 3")
