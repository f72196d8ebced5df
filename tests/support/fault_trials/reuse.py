"""The faults again, in a run's save that takes a file from an earlier step."""

import random
import shutil
import time
from collections import Counter
from functools import partial
from itertools import count

import relume
from exact_trees import portrait
from fault_trials.injection import FAULTS, with_fault
from fault_trials.power import crash_states, lay_down
from fault_trials.processes import child
from run_support import adapted, inodes


def _two_steps(folder, **options):
    shutil.rmtree(folder, ignore_errors=True)
    run = relume.Run(folder, background=False, group=False, **options)
    for step in (1, 2):
        run.save(step, adapted(step))
    return run


def _judge(folder, allowed):
    """Every step that is there must be whole, and the newest must be one of those allowed."""
    run = relume.Run(folder, group=False)
    try:
        found = {step: relume.load(run.path(step)) for step in run.steps()}
    except relume.Error:
        return "lost"
    if any(portrait(state) != portrait(adapted(step)) for step, state in found.items()):
        return "wrong"
    return "whole" if max(found, default=None) in allowed else "lost"


def _goes_on(folder):
    """Say whether a new job leaves nothing but its own two steps, which share no file."""
    run = relume.Run(folder, keep_last=2, background=False, group=False)
    start, _ = run.resume(adapted(0))
    steps = [start + 1, start + 2]
    for step in steps:
        run.save(step, adapted(step))
    places = sorted(folder.iterdir())
    is_clean = len(places) == 2 and not inodes(places[0]) & inodes(places[1])
    return is_clean and _judge(folder, steps[-1:]) == "whole"


def failing_operations(folder, fault, *, stride=1):
    """Fail each file operation of the third save in turn, with the pruning of its source."""

    def is_counted(operation):
        # A look that fails stands for the others, or there would be hundreds.
        return operation.name not in ("stat", "listdir") or "relume-" in operation.path

    (kind, _), outcomes = FAULTS[fault], Counter()
    for chosen in count(0, stride):
        run = _two_steps(folder, keep_last=2)
        save = partial(run.save, 3, adapted(3))
        failed, error = with_fault(folder, fault, chosen, save, is_counted)
        run.close()
        if not failed:
            return outcomes
        outcome = _judge(folder, {2, 3} if error else {3})
        if outcome == "whole" and error and not isinstance(error, kind):
            outcome = f"unclear ({error!r})"
        if outcome == "whole" and not _goes_on(folder):
            outcome = "debris"
        outcomes[outcome if outcome == "whole" else f"{outcome} at {failed[0]}"] += 1


def power_losses(root):
    """Judge every state that a crash during or after the third save could leave."""
    run, outcomes = _two_steps(root), Counter()
    during, afterwards = crash_states(root, lambda: run.save(3, adapted(3)))
    if not inodes(run.path(1)) & inodes(run.path(3)):
        raise RuntimeError("the save took no file")
    for state in during | afterwards:
        lay_down(root, state)
        outcomes[_judge(root, {3} if state in afterwards else {2, 3})] += 1
    return outcomes


def kills(folder, trials):
    """Kill a job that does nothing but save, at random times, and start it again."""

    def job(pipe):
        run = relume.Run(folder, keep_last=2, group=False)
        for step in count(run.resume(adapted(0))[0] + 1):
            run.save(step, adapted(step))
            pipe.send(step - 1)

    _two_steps(folder).close()
    chance, outcomes = random.Random(0), Counter()
    for _ in range(trials):
        with child(job) as pipe:
            pipe.recv()
            began, committed = time.perf_counter(), pipe.recv()
            time.sleep(chance.uniform(0, 2 * (time.perf_counter() - began)))
        outcomes[_judge(folder, range(committed, 2**62))] += 1
    if not _goes_on(folder):
        outcomes["debris"] += 1
    return outcomes
