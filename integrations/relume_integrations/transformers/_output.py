"""The Trainer's output folder: which checkpoint to go on from, and which ones to keep."""

import itertools
import logging
import os
import shutil
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar, cast

import relume
from relume.plugin import Location, Team
from relume_integrations.transformers import _stock

_log = logging.getLogger("relume")
_Plain = TypeVar("_Plain")


def is_own(checkpoint: str) -> bool:
    """Say whether relume has saved, or begun to save, in a folder."""
    specs = (spec for backend in relume.backends().values() for spec in backend.formats)
    return next(spec for spec in specs if spec.name == "relume").recognise(Location(checkpoint)) > 0


def _is_stock(checkpoint: str) -> bool:
    return bool(Location(checkpoint).names) and not is_own(checkpoint)


def _is_output(path: str) -> bool:
    has_steps = any(name.startswith("checkpoint-") for name in Location(path).names)
    return has_steps and not _stock.is_finished(path)


class Output:
    """Owns the run, and the thread that applies `save_total_limit` after each commit.

    That limit counts the best checkpoint and the stock Trainer's, and takes whole folders with it.
    A run's own rules do none of that.
    """

    def __init__(self, folder: str, *, timeout: float, reuse: bool) -> None:
        self._folder = folder
        self.run = relume.Run(folder, prefix="checkpoint", timeout=timeout, reuse=reuse)
        self._team = Team(None, timeout, "trainer")
        self._rotator = ThreadPoolExecutor(1, "relume-rotate")
        self._rotation: Future[None] | None = None
        self._fork: int | None = None
        """The step to rewind to before the first save, if the folder holds later ones."""
        self._saves = 0

    def __enter__(self) -> Self:
        self.run.__enter__()
        return self

    def __exit__(self, kind: object, raised: BaseException | None, trace: object) -> None:
        try:
            self.wait()
        except Exception as error:
            if raised is None:
                raise
            raised.add_note(f"The last save to {self._folder} failed as well: {error!r}")
        finally:
            self._rotator.shutdown()
            self.run.__exit__(kind, raised, trace)

    def path(self, step: int) -> str:
        """Spell a checkpoint's path as the Trainer does, since it compares them as text."""
        return os.path.join(self._folder, f"checkpoint-{step}")

    def wait(self) -> None:
        """Wait for the save in flight and the rotation after it, and raise its failure."""
        rotation, self._rotation = self._rotation, None
        if rotation:
            rotation.result()

    def choose(self, wanted: bool | str | os.PathLike[str] | None) -> str | None:
        if not wanted:
            return None
        if wanted is True:
            return self._newest_sound()
        path = os.fspath(wanted)
        if self._from_rank_0(lambda: _is_output(path)):
            raise relume.NotFoundError(
                f"{path} is a Trainer's output folder; name one of its checkpoints, or make it the "
                "output_dir and pass resume_from_checkpoint=True"
            )
        if problem := self._from_rank_0(lambda: _is_stock(path) and _stock.problem_with(path)):
            raise relume.CorruptError(
                f"{path} cannot be resumed: {problem}; name another checkpoint, or pass "
                "resume_from_checkpoint=True for the newest sound one"
            )
        return path

    def _newest_sound(self) -> str | None:
        damage = []
        for step, status, is_stock in self._from_rank_0(self._candidates):
            path = self.path(step)
            if status == "incomplete":
                _log.warning("passing over %s, whose save never finished", path)
            elif problem := self._problem_with(step, is_stock=is_stock):
                damage.append(f"step {step}: {problem}")
                warnings.warn(f"resume skips the damaged {damage[-1]}", stacklevel=2)
            else:
                _log.warning("resuming from %s", path)
                return path
        if damage:
            heading = f"no checkpoint in {self._folder} is sound; use a copy, or a new folder"
            raise relume.CorruptError("\n".join([heading, *damage]))
        self._from_rank_0(lambda: self._set_torn_aside(after=0))
        # The run refuses to call a folder empty that is not.
        self.run.resume({}, unexpected="ignore")
        return None

    def _candidates(self) -> list[tuple[int, str, bool]]:
        """Give each step that is not abandoned, newest first: its status, and if it is stock."""
        found = []
        for entry in reversed(self._history()):
            status, is_stock = entry.status, _is_stock(entry.path)
            if is_stock and status != "abandoned":
                status = "complete" if _stock.is_finished(entry.path) else "incomplete"
            if status != "abandoned":
                found.append((entry.step, status, is_stock))
        return found

    def _history(self) -> list[Any]:
        """Leave out the numbered checkpoints of tools other than a Trainer."""
        history = self.run.history()
        return [each for each in history if Location(each.path).name == f"checkpoint-{each.step}"]

    def _problem_with(self, step: int, *, is_stock: bool) -> str:
        if is_stock:
            return self._from_rank_0(lambda: _stock.problem_with(self.path(step)))
        try:
            self.run.resume({}, step=step, unexpected="ignore")
        except relume.CorruptError as error:
            return str(error)
        return ""

    def begin(self, step: int, source: str | None) -> None:
        """Note where training starts. What lies beyond is abandoned only when there is a save."""
        self.wait()
        self._fork = self._from_rank_0(lambda: self._find_fork(step, source))

    def _find_fork(self, step: int, source: str | None) -> int | None:
        self._set_torn_aside(after=step)
        steps = self.run.steps()
        is_here = source is not None and os.path.realpath(source) == os.path.realpath(
            self.path(step)
        )
        is_abandoned = any(e.step == step and e.status == "abandoned" for e in self._history())
        if max(steps, default=0) <= step and not (is_here and is_abandoned):
            return None
        return step if is_here and (is_abandoned or step in steps) else 0

    def _set_torn_aside(self, *, after: int) -> None:
        """Free the names of the stock folders that are no checkpoints, and keep what they hold."""
        for entry in self._history():
            if entry.step <= after or not _is_stock(entry.path):
                continue
            if entry.status == "incomplete" or not _stock.is_finished(entry.path):
                stem = os.path.join(self._folder, f"old-checkpoint-{entry.step}")
                places = (f"{stem}.aside-{count}" for count in itertools.count(1))
                aside = next(place for place in places if not os.path.lexists(place))
                _log.warning("%s is in the way of this run, and moves to %s", entry.path, aside)
                os.rename(entry.path, aside)

    def prepare(self) -> None:
        """Make way for a save."""
        self.wait()
        fork, self._fork = self._fork, None
        if fork is not None and (abandoned := self.run.rewind(fork)):
            _log.warning("going on from step %d abandons the steps %s", fork, abandoned)

    def rotate_later(self, limit: int | None, best: str | None) -> None:
        """Follow the save in flight. If it fails, nothing is removed."""
        self._saves += 1
        self._rotation = self._rotator.submit(self._rotate, limit or 0, best)

    def _rotate(self, limit: int, best: str | None) -> None:
        self.run.wait()
        if self._team.rank != 0 or limit <= 0:
            return
        try:
            for path in self._superseded(limit, best and os.path.realpath(best)):
                _remove(path)
        except (OSError, relume.Error) as error:
            _log.warning("could not prune %s: %s", self._folder, error)

    def _superseded(self, limit: int, best: str | None) -> list[str]:
        sound = [step for step, status, _ in self._candidates() if status == "complete"]
        if len(sound) < limit:
            return []
        bests = [step for step in sound if os.path.realpath(self.path(step)) == best]
        # The newest and the best count first, and stay even if the limit is 1.
        kept = list(dict.fromkeys([sound[0], *bests, *sound]))[:limit]
        horizon = min(set(kept) - set(bests), default=sound[0])
        going = []
        for entry in self._history():
            if entry.status == "abandoned":
                is_superseded = self._saves >= limit
            else:
                is_superseded = entry.step < horizon and entry.status != "unknown"
            if is_superseded and os.path.realpath(entry.path) != best:
                going.append(entry.path)
        return going

    def _from_rank_0(self, ask: Callable[[], _Plain]) -> _Plain:
        with self._team.failing_together():
            answers = self._team.exchange("looking", ask() if self._team.rank == 0 else None)
        return cast(_Plain, answers[0])


def _remove(path: str) -> None:
    """It stops being a checkpoint first, so that a kill leaves nothing that passes for one."""
    if os.path.islink(path) or not os.path.isdir(path):
        return
    if is_own(path):
        relume.remove(path)
    (Location(path) / _stock.TRAINER_STATE).remove()
    if os.path.isdir(path):
        shutil.rmtree(path)
