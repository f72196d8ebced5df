"""What was asked and what was found: as text, as JSON and as JUnit XML."""

import platform
import shlex
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import entry_points, version
from textwrap import indent
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import msgspec


class Task(msgspec.Struct, frozen=True):
    """One clause to check on one role of a backend: all that a worker needs to repeat it."""

    backend: str
    role: str
    name: str
    clause: str
    title: str
    seed: int
    examples: int
    shrinks: bool = True
    """Whether to search for a smaller case after a failure, which only a reader needs."""

    @property
    def subject(self) -> str:
        return printable(f"{self.role} {self.name}")

    @property
    def command(self) -> str:
        backend = shlex.quote(self.backend)
        return f"relume conformance {backend} --seed {self.seed} --examples {self.examples}"


class Result(msgspec.Struct):
    """What came of one task. The worker fills it in, and the reports only read it."""

    task: Task
    status: str
    """`pass`, `fail`, `undeclared` for a capability that was rightly withheld, `unshown` if there
    was nothing to try the clause on, or `unrun`."""
    ran: int = 0
    seconds: float = 0.0
    note: str = ""
    not_shown: list[str] = []
    problem: str = ""
    case: str = ""
    versions: dict[str, str] = {}

    @property
    def failed(self) -> bool:
        return self.status not in ("pass", "undeclared", "unshown")

    def line(self) -> str:
        status = "FAIL" if self.failed else self.status
        noun = "example" if self.ran == 1 else "examples"
        count = f"{self.ran:>4} {noun:<8}"
        first = f"  {self.task.clause:<5}{self.task.title:<28}{status:<11}{count} {self.note}"
        gaps = [f"       not shown: {gap}" for gap in self.not_shown]
        return printable("\n".join([first.rstrip(), *gaps]))

    def details(self) -> str:
        case = f"case:\n{indent(self.case, '  ')}\n" if self.case else ""
        return printable(f"{self.problem}\n{case}repeat: {self.task.command}")


def printable(text: str) -> str:
    """Write each control character but the newline as its escape, such as `\\x1b`."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def versions(results: Sequence[Result]) -> dict[str, str]:
    found = {"python": platform.python_version()}
    found |= {name: version(name) for name in ("relume", "hypothesis", "numpy")}
    backends = {result.task.backend for result in results}
    for point in entry_points(group="relume.backends"):
        if point.name in backends and point.dist:
            found[point.dist.name] = point.dist.version
    return found | {name: text for result in results for name, text in result.versions.items()}


def verdict(results: Sequence[Result], seconds: float) -> str:
    """Sum up one backend."""
    task, counts = results[0].task, Counter(result.status for result in results)
    outcome = "does not conform" if any(result.failed for result in results) else "conforms"
    gaps = ", ".join(dict.fromkeys(result.task.clause for result in results if result.not_shown))
    return printable(
        f"{task.backend} {outcome}: {counts['pass']} passed, {counts['undeclared']} undeclared, "
        f"{counts['fail']} failed, in {seconds:.0f} s\n"
        + (f"  not shown, in whole or in part: {gaps}\n" if gaps else "")
        + f"  seed {task.seed}, examples {task.examples}; "
        + ", ".join(f"{name} {text}" for name, text in versions(results).items())
    )


def _json_entry(result: Result) -> dict[str, object]:
    task = result.task
    entry: dict[str, object] = {
        "backend": task.backend,
        "role": task.role,
        "name": task.name,
        "clause": task.clause,
        "title": task.title,
        "status": result.status,
        "examples": result.ran,
        "seconds": round(result.seconds, 3),
    }
    if result.failed:
        return entry | {"problem": result.problem, "case": result.case, "repeat": task.command}
    return entry | {"note": result.note, "not_shown": result.not_shown}


def as_json(results: Sequence[Result]) -> bytes:
    report = {
        "conforms": not any(result.failed for result in results),
        "seed": results[0].task.seed,
        "examples": results[0].task.examples,
        "versions": versions(results),
        "clauses": [_json_entry(result) for result in results],
    }
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"


def as_junit(results: Sequence[Result]) -> bytes:
    root = Element("testsuites")
    for backend in dict.fromkeys(result.task.backend for result in results):
        own = [result for result in results if result.task.backend == backend]
        failures = sum(result.failed for result in own)
        unshown = sum(result.status == "unshown" for result in own)
        counts = {"tests": len(own), "failures": failures, "errors": 0, "skipped": unshown}
        suite = SubElement(root, "testsuite", {k: str(n) for k, n in counts.items()}, name=backend)
        properties = SubElement(suite, "properties")
        settings = {"seed": own[0].task.seed, "examples": own[0].task.examples}
        for name, value in (settings | versions(own)).items():
            SubElement(properties, "property", name=name, value=str(value))
        for result in own:
            task = result.task
            case = SubElement(
                suite,
                "testcase",
                classname=f"{backend}.{task.role}.{task.name}",
                name=f"{task.clause} {task.title}",
                time=f"{result.seconds:.3f}",
            )
            if result.failed:
                details = result.details()
                SubElement(case, "failure", message=details.partition("\n")[0]).text = details
            elif result.status == "unshown":
                SubElement(case, "skipped", message=printable("; ".join(result.not_shown)))
            SubElement(case, "system-out").text = result.line().strip()
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document
