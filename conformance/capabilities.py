"""Prints docs/reference/capabilities.md from what the backends declare."""

from relume_conformance._harness.subject import CAPABILITIES, roles

BACKENDS = ("safetensors", "torch_fsdp", "jax_orbax", "tf", "pickle", "hdf5")
INTRODUCTION = """\
# Capabilities

What each built-in backend declares, and `hdf5`, which is the
[example](../tutorial/writing-a-backend.md). The [contract](contract.md#capabilities) defines each
column. The conformance suite checks that what is marked works, and that what is not marked is
withheld. `relume backends` shows what you have.

This page is generated: `python conformance/capabilities.py > docs/reference/capabilities.md`."""


def table(role: str) -> list[list[str]]:
    rows = [[role.title(), "Backend", "Needs", *(f"`{name}`" for name in CAPABILITIES[role])]]
    rows.append(["---"] * len(rows[0]))
    subjects = [subject for name in BACKENDS for subject in roles(name) if subject.role == role]
    for subject in subjects:
        marks = ["yes" if subject.declares(name) else "-" for name in CAPABILITIES[role]]
        needs = ", ".join(subject.spec.requires) or "-"
        rows.append([f"`{subject.name}`", f"`{subject.backend}`", needs, *marks])
    return rows


if __name__ == "__main__":
    print(INTRODUCTION)
    for role in CAPABILITIES:
        print(f"\n## {role.title()}s\n")
        for row in table(role):
            print(f"| {' | '.join(row)} |")
