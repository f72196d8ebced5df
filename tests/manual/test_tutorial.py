"""The tutorial is followed from its own text, and the rehearsal's page goes on with its script."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from manual_pages import ROOT

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.M | re.S)
STYLE = re.compile(r"\x1b\[[0-9;]*m|\r")
ERASED_PROGRESS_BAR = re.compile(r"\x1b\[\?25l.*\x1b\[2K", re.S)
LOSS = re.compile(r"(?<=loss[ =])[0-9.]+")


def blocks_of(page):
    return BLOCK.findall((ROOT / "docs" / page).read_text())


def in_a_terminal(command, folder):
    """Give what a user would see, with the shell's word for a kill."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "COLUMNS": "200", "TERM": "xterm"}
    screen, device = os.openpty()
    with subprocess.Popen(
        f"exec env {command}", shell=True, cwd=folder, env=environment, stdout=device, stderr=device
    ) as process:
        os.close(device)
        shown = b""
        with open(screen, "rb", buffering=0) as stream, contextlib.suppress(OSError):
            while chunk := stream.read(4096):  # Linux ends a terminal's output with an error.
                shown += chunk
    text = STYLE.sub("", ERASED_PROGRESS_BAR.sub("", shown.decode()))
    lines = [line.rstrip() for line in text.splitlines()]
    if process.returncode == -signal.SIGKILL:
        lines.append("Killed")
    return "".join(f"{line}\n" for line in lines)


def assert_shown(expected, output):
    """`...` stands for any text. A loss may differ, since torch does not fix its random numbers."""
    parts = LOSS.sub("N", expected).split("...")
    assert re.fullmatch(".*".join(map(re.escape, parts)), LOSS.sub("N", output), re.S), output


def follow(blocks, folder):
    """Write, edit and run the script as the blocks say, and give each command's output."""
    script, outputs = folder / "train.py", []
    for language, text in blocks:
        if language == "python":
            script.write_text(text)
        elif language == "diff":
            old, new = (line[1:] for line in text.splitlines())
            assert script.read_text().count(old) == 1
            script.write_text(script.read_text().replace(old, new))
        else:
            for session in re.split(r"^\$ ", text, flags=re.M)[1:]:
                command, _, expected = session.partition("\n")
                outputs.append(in_a_terminal(command, folder))
                assert_shown(expected, outputs[-1])
    return outputs


def test_the_tutorial_shows_what_happens(tmp_path):
    unbroken, killed, resumed, *_ = follow(blocks_of("tutorial/first-run.md"), tmp_path)
    assert LOSS.findall(killed + resumed) == LOSS.findall(unbroken)


def test_a_rehearsal_finds_the_scheduler_that_the_script_forgets(tmp_path):
    script = [block for block in blocks_of("tutorial/first-run.md") if block[0] != "console"]
    commands = [block for block in blocks_of("how-to/rehearsal.md") if block[0] != "python"]
    assert follow(script + commands, tmp_path)
