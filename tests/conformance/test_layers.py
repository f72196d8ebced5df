"""The suite's parts import only downwards, and no module is in a cycle."""

from graphlib import TopologicalSorter

import grimp

PACKAGE = "relume_conformance"
LAYERS = ["_entry", "_runner", "_clauses", "strategies", "_inputs", "_harness"]


def test_the_parts_are_layers_with_no_cycle_inside():
    graph = grimp.build_graph(PACKAGE, cache_dir=None)
    assert graph.find_children(PACKAGE) == {f"{PACKAGE}.{name}" for name in [*LAYERS, "_kits"]}
    assert not graph.find_illegal_dependencies_for_layers(LAYERS, containers={PACKAGE})
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    TopologicalSorter(imports).prepare()  # Raises CycleError.
