"""The key-value store that each distributed engine already runs, as a backend presents it."""

from collections import defaultdict
from collections.abc import Sequence

from relume._plugins.roles import Group
from relume._ranks.rounds import MailboxGroup, TagState


class Mailbox:
    """A store that a set of ranks share. Keep one for the life of that set: it counts rounds.

    `post`, `collect` and `discard` must be thread-safe, and raise `GroupError` if the store is
    lost. A rank posts only keys that are absent, and discards only its own.

    Attributes:
        rank: The number of this process, from 0.
        size: The number of processes.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._tag_states: defaultdict[str, TagState] = defaultdict(TagState)

    def post(self, key: str, data: bytes) -> None:
        """Store the data under a key, for any rank to collect."""
        raise NotImplementedError

    def collect(self, keys: Sequence[str], timeout: float) -> Sequence[bytes | None]:
        """Wait until all keys are posted or the time is up, and give None for those absent."""
        raise NotImplementedError

    def discard(self, key: str) -> None:
        """Remove a key that this rank has posted."""
        raise NotImplementedError

    def before_round(self, timeout: float) -> None:
        """Do what must precede a message, such as a first meeting. It is optional."""

    def all_quiet(self, tag: str, is_quiet: bool, timeout: float) -> bool:
        """Wait for every rank, in fewer requests than a round takes. It is optional.

        A training loop asks at each step whether any rank has news. Give True if all ranks have
        come and none has. Otherwise give False, and an ordinary round follows.
        """
        return False

    def group(self, timeout: float) -> Group:
        """Give the `Group` that exchanges its messages through this store."""
        return MailboxGroup(self, self._tag_states, timeout)
