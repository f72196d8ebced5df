"""Every built-in backend conforms, and so does the example, as installed."""

import pytest

import relume_conformance


@pytest.mark.parametrize("name", ["tf", "safetensors", "jax_orbax", "pickle", "torch_fsdp", "hdf5"])
def test_the_backend_conforms(name, capsys):
    status = relume_conformance.main([name], seed=0, examples=10)
    report = capsys.readouterr()
    if "need a private network" in report.err and "FAIL" not in report.out:
        pytest.skip(f"all but the group conforms, which {report.err}")
    assert status == 0, report.out + report.err
