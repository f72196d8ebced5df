import numpy as np

import relume
from tools_support import on_a_terminal, screen_lines

HOSTILE = "[bold red]x[/]\x1b[2J\x9b\u202e\n"


def test_text_from_a_file_stays_text(run):
    tree = {HOSTILE: np.ones(2), "v": HOSTILE, "trainable": {HOSTILE: np.ones(1)}}
    with relume.Run("r") as writer:
        writer.save(1, tree, metadata={HOSTILE: HOSTILE}, metrics={HOSTILE: 1})
    relume.save("other", {HOSTILE: {"w": np.ones(1)}, "v": {"w": np.ones(1)}})
    commands = [
        "inspect r",
        "inspect r --json",
        "ls r",
        "stats r",
        "diff r other",
        "clean r",
        "export other o",
    ]
    for command in commands:
        result = run(*command.split())
        text = result.out + result.err
        assert "[bold red]x" in text, command
        assert text.replace("\n", "").isprintable(), command


def test_a_terminal_gets_a_fitted_tree_and_a_progress_bar(ok):
    name = "blocks.{}.self_attention.query_key_value.weight"
    relume.save("c", {"model": {name.format(i): np.ones((2, 3)) for i in range(50)}})
    lines = screen_lines(on_a_terminal("inspect", "c", "--depth", "9"))
    assert max(map(len, lines)) <= 80 and f"└ {name.format(49)}" in "\n".join(lines)
    assert "└ blocks.*" in on_a_terminal("inspect", "c")
    assert "100%" in on_a_terminal("convert", "c", "d")
    piped = ok("convert", "c", "e")
    assert (piped.out, piped.err) == ("Wrote e: 50 arrays, 2.4 kB.\n", "")
