def test_conformance_passes_on_its_exit_code(run):
    assert "nosuch" in (result := run("conformance", "nosuch")).out + result.err
    assert result.code == 2
