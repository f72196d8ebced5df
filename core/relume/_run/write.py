"""The part of a save that needs no live object, and so may run in the background."""

from dataclasses import dataclass

from relume import _api as relume
from relume._run.keeper import Keeper
from relume._run.terms import Terms
from relume._save.steps import StepSave
from relume._storage.retries import retrying_for
from relume.plugin import Team


@dataclass(frozen=True)
class Write:
    """One admitted save. Only rank 0 uses the keeper."""

    step: int
    save: StepSave
    terms: Terms
    keeper: Keeper
    timeout: float

    def __call__(self) -> None:
        with retrying_for(self.timeout):
            self._run()

    def _run(self) -> None:
        keeper, admission, group = self.keeper, self.terms.admission, self.terms.channel or False
        team, committed = Team(group, self.timeout, "keep"), False
        try:
            with team.failing_together():
                if admission:
                    keeper.prepare(admission)
                team.exchange("prepared")
            self._save(group)
            committed = True
            keeper.ledger.skipped.discard(self.step)
            with team.failing_together():
                if admission:
                    keeper.finish(admission)
                    keeper.release(committed=True)
                team.exchange("pruned")
        finally:
            keeper.release(committed=committed)

    def _save(self, group: object) -> None:
        try:
            self.save.write(group, self.timeout)
        except (relume.Error, FileNotFoundError) as error:
            if self.terms.admission:
                self.keeper.explain(error)
            raise
