def test_backends_lists_roles_and_capabilities(ok):
    assert "orbax" in ok("backends").out
    default = ok("backends", "--json").json["safetensors"]["formats"][0]
    assert default["name"] == "relume" and "sharded" in default["capabilities"]
