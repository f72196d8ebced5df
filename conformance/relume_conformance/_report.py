"""What was asked and what was found: as text, as JSON and as JUnit XML."""

import platform
import shlex
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import entry_points, version
from textwrap import indent
from xml.etree import ElementTree

import msgspec


class Task(msgspec.Struct, frozen=True):
    backend: str
    role: str
    name: str
    clause: str
    title: str
    seed: int
    examples: int

    @property
    def subject(self) -> str:
        return printable(f"{self.role} {self.name}")

    @property
    def command(self) -> str:
        backend = shlex.quote(self.backend)
        return f"relume conformance {backend} --seed {self.seed} --examples {self.examples}"


class Result(msgspec.Struct):
    task: Task
    status: str
    """`pass`, `fail`, `undeclared` for a capability that was rightly withheld, or `unrun`."""
    ran: int = 0
    seconds: float = 0.0
    note: str = ""
    problem: str = ""
    case: str = ""
    versions: dict[str, str] = {}

    @property
    def failed(self) -> bool:
        return self.status not in ("pass", "undeclared")

    def line(self) -> str:
        status = "FAIL" if self.failed else self.status
        count = f"{self.ran:>4} example{'s' * (self.ran != 1):1}"
        return (
            f"  {self.task.clause:<5}{self.task.title:<28}{status:<11}{count} {self.note}".rstrip()
        )

    def details(self) -> str:
        case = f"case:\n{indent(self.case, '  ')}\n" if self.case else ""
        return printable(f"{self.problem}\n{case}repeat: {self.task.command}")


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def versions(results: Sequence[Result]) -> dict[str, str]:
    found = {"python": platform.python_version()}
    found |= {name: version(name) for name in ("relume", "hypothesis", "numpy")}
    backends = {result.task.backend for result in results}
    for point in entry_points(group="relume.backends"):
        if point.name in backends and point.dist:
            found[point.dist.name] = point.dist.version
    return found | {name: text for result in results for name, text in result.versions.items()}


def verdict(results: Sequence[Result]) -> str:
    """Sum up one backend."""
    task, counts = results[0].task, Counter(result.status for result in results)
    outcome = "does not conform" if any(result.failed for result in results) else "conforms"
    return printable(
        f"{task.backend} {outcome}: {counts['pass']} passed, {counts['undeclared']} undeclared, "
        f"{counts['fail']} failed, in {sum(result.seconds for result in results):.0f} s\n"
        f"  seed {task.seed}, examples {task.examples}; "
        + ", ".join(f"{name} {text}" for name, text in versions(results).items())
    )


def as_json(results: Sequence[Result]) -> bytes:
    clauses = [
        {
            name: getattr(result.task, name)
            for name in ("backend", "role", "name", "clause", "title")
        }
        | {"status": result.status, "examples": result.ran, "seconds": round(result.seconds, 3)}
        | (
            {"problem": result.problem, "case": result.case, "repeat": result.task.command}
            if result.failed
            else {"note": result.note}
        )
        for result in results
    ]
    report = {
        "conforms": not any(result.failed for result in results),
        "seed": results[0].task.seed,
        "examples": results[0].task.examples,
        "versions": versions(results),
        "clauses": clauses,
    }
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"


def as_junit(results: Sequence[Result]) -> bytes:
    root, add = ElementTree.Element("testsuites"), ElementTree.SubElement
    for backend in dict.fromkeys(result.task.backend for result in results):
        own = [result for result in results if result.task.backend == backend]
        failures = sum(result.failed for result in own)
        counts = {"tests": str(len(own)), "failures": str(failures), "errors": "0", "skipped": "0"}
        suite = add(root, "testsuite", counts, name=backend)
        properties = add(suite, "properties")
        settings = {"seed": own[0].task.seed, "examples": own[0].task.examples}
        for name, value in (settings | versions(own)).items():
            add(properties, "property", name=name, value=str(value))
        for result in own:
            task = result.task
            names = {"classname": f"{backend}.{task.role}.{task.name}"}
            names |= {"name": f"{task.clause} {task.title}", "time": f"{result.seconds:.3f}"}
            case = add(suite, "testcase", names)
            if result.failed:
                details = result.details()
                add(case, "failure", message=details.partition("\n")[0]).text = details
            add(case, "system-out").text = result.line().strip()
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document
