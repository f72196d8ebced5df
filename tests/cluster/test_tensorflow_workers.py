"""What a loop's questions cost on TensorFlow's coordination service, counted on real workers."""

import subprocess
import sys

import tf_stopping
from loopback import loopback_only


def test_workers_agree_on_stopping_in_two_requests_each(tmp_path):
    command = [*loopback_only(), sys.executable, tf_stopping.__file__, tmp_path]
    subprocess.run(command, check=True, timeout=380)
