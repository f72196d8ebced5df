"""Every built-in backend conforms, and so does the example, as installed."""

from contextlib import closing

import pytest

from relume_conformance._runner.plan import MIN_EXAMPLES, plan
from relume_conformance._runner.worker import Worker


@pytest.mark.parametrize("name", ["tf", "safetensors", "jax_orbax", "pickle", "torch_fsdp", "hdf5"])
def test_the_backend_conforms(name):
    # The command may start a second worker, which repeats the imports and finds no idle core here.
    with closing(Worker()) as worker:
        results = [worker.run(task) for task in plan(name, 0, MIN_EXAMPLES)]
    unrun = [result for result in results if "need a private network" in result.problem]
    failed = [result for result in results if result.failed and result not in unrun]
    assert not failed, "\n".join(f"{r.task.subject}{r.line()}\n{r.details()}" for r in failed)
    if unrun:
        pytest.skip(f"all but the group conforms: {unrun[0].problem}")
