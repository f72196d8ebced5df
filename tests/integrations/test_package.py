import subprocess
import sys


def test_the_package_imports_no_framework():
    code = "import sys, relume_integrations; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    imported = set(done.stdout.split())
    assert "relume_integrations" in imported
    assert not imported & {"jax", "keras", "lightning", "tensorflow", "torch"}
