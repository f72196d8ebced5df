"""An `IterableDataset` of Hugging Face's `datasets`, by itself or in a StatefulDataLoader.

Its own load ignores a state unless the dataset is at the same epoch, and then applies that state to
every later pass. Its state has no shuffle buffer. What shows these things is private, and is used
only here: `_starting_state_dict`, `_ex_iterable`, `_distributed`, and a loader's `_snapshot`.
"""

from dataclasses import replace
from typing import Any

from relume.plugin import Branch, Scope, Stage
from relume_integrations._loaders.passes import passes_over

_EPOCH = "_relume_epoch"
_LOOP_ENDED = "_relume_loop_ended"


class _Once(dict[str, Any]):
    """A starting state that counts as empty once a pass has taken its position.

    A pass reads the position once, or twice in a loader's worker.
    """

    def __init__(self, state: dict[str, Any], reads: int = 1) -> None:
        super().__init__(state)
        self._reads_left = reads

    def __getitem__(self, key: str) -> Any:
        if key == "examples_iterable":
            self._reads_left -= 1
        return super().__getitem__(key)

    def __bool__(self) -> bool:
        return self._reads_left > 0


def describe_stream(stream: Any) -> Branch:
    def content(scope: Scope) -> object:
        if scope.restoring:
            return {}
        waiting = stream._starting_state_dict
        is_unused = isinstance(waiting, _Once) and waiting and waiting["epoch"] == stream.epoch
        state = {**waiting} if is_unused else stream.state_dict()
        if state["epoch"] == stream.epoch and _has_moved(state.get("examples_iterable")):
            _warn_of_buffer(stream, scope)
            # The state is the same at a pass's last example and at its end.
            if not is_unused and not passes_over(stream):
                state[_LOOP_ENDED] = True
        return {**state, _EPOCH: stream.epoch}

    def rebuild(state: dict[str, Any]) -> object:
        stream.set_epoch(state.pop(_EPOCH, state["epoch"]))
        stream.load_state_dict(_Once(state))
        # A loop that was left goes on from there. After one that ran out, the next pass is whole.
        if state.get(_LOOP_ENDED) and next(iter(stream), None) is not None:
            stream.load_state_dict(_Once(state))
        return stream

    is_share = stream._distributed and _has_moved(stream.state_dict().get("examples_iterable"))
    per_rank: Any = "ask" if is_share else None
    return Branch(content, rebuild, Stage.STATE, replaced=True, per_rank=per_rank)


def around_loader(branch: Branch, loader: Any) -> Branch:
    """Add to the branch of a StatefulDataLoader, or of its wrapper, what its stream needs."""
    from relume_torch.wrappers import LoaderPosition

    stream, position = loader.dataset, LoaderPosition(loader)
    in_epoch = position.in_epoch

    def content(scope: Scope) -> object:
        state: Any = branch.content(scope)
        if in_epoch and not scope.restoring:
            _warn_of_buffer(stream, scope)
        return {**_in_plain_dicts(state), _EPOCH: stream.epoch}

    def rebuild(state: dict[str, Any]) -> object:
        stream.set_epoch(state.pop(_EPOCH, stream.epoch))
        stream._starting_state_dict = None
        restored = branch.rebuild(state)
        reads = 2 if loader.num_workers else 1
        for part in _dataset_states(loader.next_iter_state or {}):
            if part["dataset_state"]:
                # No pass goes on from the end of a stream, though a worker asks it once more.
                has_ended = (part.get("fetcher_state") or {}).get("fetcher_ended")
                goes_on = position.in_epoch and not (has_ended and not loader.num_workers)
                part["dataset_state"] = _Once(part["dataset_state"], reads if goes_on else 0)
        return restored

    per_rank: Any = "ask" if stream._distributed and in_epoch else branch.per_rank
    return replace(branch, content=content, rebuild=rebuild, per_rank=per_rank)


def _dataset_states(state: dict[str, Any]) -> list[dict[str, Any]]:
    """Give the parts of a loader's state that have a `dataset_state`: itself, or each worker's."""
    if "_snapshot" in state:
        return list(state["_snapshot"]["_worker_snapshots"].values())
    return [state] if "dataset_state" in state else []


def _in_plain_dicts(state: Any) -> Any:
    """Copy the state of a loader that has been restored and not used, without its `_Once`."""
    if type(state) not in (dict, _Once):
        return state
    return {key: _in_plain_dicts(part) for key, part in state.items()}


def _has_moved(state: object) -> bool:
    """Say whether any count in a stream's state has left zero."""
    if isinstance(state, dict):
        return any(_has_moved(part) for key, part in state.items() if key != "bit_generator_state")
    if isinstance(state, list):
        return any(map(_has_moved, state))
    return type(state) is int and state > 0


def _warn_of_buffer(stream: Any, scope: Scope) -> None:
    stages = [stream._ex_iterable]
    for stage in stages:
        if getattr(stage, "buffer_size", 0) > 1:
            scope.warn(
                f"the {stage.buffer_size} examples that its shuffle buffer may hold are not saved, "
                "so this epoch will not resume exactly; shuffle the data before streaming it, or "
                "with buffer_size=1"
            )
            return
        stages += getattr(stage, "ex_iterables", ())
        if hasattr(stage, "ex_iterable"):
            stages.append(stage.ex_iterable)
