"""`relume verify`: names each damaged file and leaf."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import relume
from relume import CorruptError, NotFoundError
from relume.plugin import Location
from relume_tools._cli import terminal
from relume_tools._cli.options import CHECKPOINT_HELP, Json, Trust, path_argument
from relume_tools._state.runs import Step, steps_in, warn_of_loose_files, with_status
from relume_tools._state.wording import listed, plural, short_path, size, steps_text

if TYPE_CHECKING:
    from relume_tools._work.verify import Findings


def verify(
    path: Annotated[str, path_argument("PATH", CHECKPOINT_HELP)],
    every_step: Annotated[bool, typer.Option("--all", help="Read every step of a run.")] = False,
    as_json: Json = False,
    trust: Trust = False,
) -> int:
    """Read a whole checkpoint, and name each damaged file and leaf."""
    from relume_tools._work.verify import Findings, examine_folder

    history = steps_in(path, last=None if every_step else 1)
    if every_step and history:
        return _verify_run(path, history, as_json=as_json, trust=trust)
    try:
        checkpoint = relume.open(path, trust=trust)
    except CorruptError as error:
        if not as_json:
            raise
        findings = Findings(path, damage=[str(error)])
    else:
        with checkpoint:
            findings = examine_folder(checkpoint, path, trust=trust, progress=terminal.progress)
    unread = []
    if history:
        read = {step.step for step in history if str(Location(step.path)) == findings.path}
        unread = sorted({*relume.Run(path).steps(), *with_status(history, "abandoned")} - read)
    if as_json:
        terminal.print_json(_as_json(findings) | {"unchecked_steps": unread})
    else:
        _print_findings(findings)
        if unread:
            terminal.say(f"Not checked: {steps_text(unread)}. To read every step, pass --all.")
    return 1 if findings.all_damage else 0


def _verify_run(path: str, history: Sequence[Step], *, as_json: bool, trust: bool) -> int:
    from relume_tools._work.verify import examine_run

    warn_of_loose_files(path)
    entries, read, failed = [], [], []
    for step, findings in examine_run(history, trust=trust, progress=terminal.progress):
        entry = {"step": step.step, "status": step.status, "path": step.path, "ok": None}
        entries.append(entry | (_as_json(findings) if findings else {}))
        if findings:
            read.append(step.step)
            if findings.all_damage:
                failed.append(step.step)
        if not as_json:
            _print_step(step, findings)
    if not read:
        raise NotFoundError(f"{path} has no finished step to verify")
    if as_json:
        report = {"path": str(Location(path)), "ok": not failed, "failed_steps": failed}
        terminal.print_json(report | {"steps": entries})
    elif failed:
        verdict = f"{len(failed)} of {plural(len(read), 'step')} failed: {steps_text(failed)}."
        terminal.say(verdict, fg="red", bold=True)
    else:
        terminal.say(f"Read {plural(len(read), 'step')}, and found no damage.", bold=True)
    return 1 if failed else 0


def _as_json(findings: "Findings") -> dict[str, Any]:
    return {
        "path": findings.path,
        "ok": not findings.all_damage,
        "damage": findings.all_damage,
        "format": findings.format,
        "checksums": findings.checksums,
        "damaged_leaves": findings.damaged_leaves,
        "files": findings.files,
        "beside": [_as_json(other) for other in findings.beside],
        "unchecked": findings.unchecked,
    }


def _print_step(step: Step, findings: "Findings | None") -> None:
    where = short_path(step.path)
    if findings is None:
        reason = step.problem or "it has been removed"
        terminal.say(f"{where} is not checked: {reason}.")
    elif step.status == "unknown" and findings.format is None:
        terminal.say(f"{where} cannot be checked.", fg="red", bold=True)
        terminal.say(short_path(findings.damage[0]))
    else:
        _print_findings(findings, " (abandoned)" if step.status == "abandoned" else "")


def _print_findings(findings: "Findings", remark: str = "") -> None:
    where, arrays = short_path(findings.path) + remark, plural(findings.arrays, "array")
    contents = f"{arrays}, {size(findings.nbytes)}"
    if findings.files:
        contents += f", {plural(len(findings.files), 'attached file')}"
    if findings.all_damage:
        terminal.say(f"{where} is damaged.", fg="red", bold=True)
        for line in findings.all_damage:
            terminal.say(short_path(line))
        if names := findings.damaged_leaves:
            terminal.say(f"{len(names):,} of {arrays} cannot be read:")
            for name in names:
                terminal.say(f"  {name}")
    elif findings.checksums:
        terminal.say(f"{where} is sound: {contents}, all checksums match.")
    else:
        terminal.say(f"{where} can be read: {contents}.")
        terminal.say(f"This {findings.format} file has no checksums, so changed values go unseen.")
    _print_others(findings)


def _print_others(findings: "Findings") -> None:
    verdicts = {
        True: "Also sound",
        False: "Also readable, with no checksums",
        None: "Damaged",
    }
    for checksums, verdict in verdicts.items():
        names = [
            os.path.basename(one.path) for one in findings.beside if one.checksums is checksums
        ]
        if names:
            terminal.say(f"{verdict}: {listed(names)}.")
    if findings.unchecked:
        terminal.say(f"Not checked: {listed(findings.unchecked)}.")
