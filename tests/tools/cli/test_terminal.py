import contextlib
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import relume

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
        "diff r other",
        "clean r",
        "export other o",
    ]
    for command in commands:
        result = run(*command.split())
        text = result.out + result.err
        assert "[bold red]x" in text, command
        assert text.replace("\n", "").isprintable(), command


def on_a_terminal(*arguments):
    pty = pytest.importorskip("pty")
    reader, writer = pty.openpty()
    environment = os.environ | {"COLUMNS": "80", "TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, "-m", "relume_tools", *arguments]
    with subprocess.Popen(command, stdout=writer, stderr=writer, env=environment):
        os.close(writer)
        output = b""
        with open(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while chunk := screen.read(4096):
                output += chunk
    return output.decode()


def test_a_terminal_gets_a_fitted_tree_and_a_progress_bar(ok):
    name = "blocks.{}.self_attention.query_key_value.weight"
    relume.save("c", {"model": {name.format(i): np.ones((2, 3)) for i in range(50)}})
    lines = re.sub(r"\x1b\[\d*m", "", on_a_terminal("inspect", "c", "--depth", "9")).splitlines()
    assert max(map(len, lines)) <= 80 and f"└ {name.format(49)}" in "\n".join(lines)
    assert "└ blocks.*" in on_a_terminal("inspect", "c")
    assert "100%" in on_a_terminal("convert", "c", "d")
    piped = ok("convert", "c", "e")
    assert (piped.out, piped.err) == ("Wrote e: 50 arrays, 2.4 kB.\n", "")
