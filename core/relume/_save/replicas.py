"""The proof that the ranks' copies of an array are equal: a digest of every byte of each.

Reading every byte first would make a save of replicas much slower. So large copies whose samples
are equal are written once while their digests are made, and the digests are compared before the
commit. If any differ, nothing is committed, and the save begins again with the digests.
A background save cannot begin again, so it takes the digests first.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Lock, Thread

import msgspec
from xxhash import xxh3_64_hexdigest

from relume._data.boxes import Box
from relume._data.digests import checksum, checksum_of, fingerprint
from relume._data.leaf import Array, Leaf
from relume._data.record import Record
from relume._ranks.rounds import Answer
from relume._ranks.team import Team
from relume._storage.threads import run_in_threads, usable_cores

_SAMPLED_FROM = 1 << 20
_SAMPLED_ELEMENTS = 1024
_BYTES_IN_A_TASK = 16 << 20
_MAX_THREADS = 8

_Part = tuple[Leaf, Array, Box]
_Claim = tuple[str, str, str]
"""A leaf's name, the digest of its sample, and that of all its bytes."""


def with_replicas_proved(
    write: Callable[[dict[Leaf, str]], int], record: Record, team: Team, *, may_guess: bool
) -> int:
    """Call `write` with a digest of each copy, once or twice. A job guesses wrong only once."""
    copies = _Copies(record)
    copies.fingerprints()  # What is on a device then need not cross to be compared.
    if may_guess and not team._memory.get("guessed wrong"):
        with suppress(_NotReplicas), copies.proved_meanwhile(team) as guesses:
            return write(guesses)
        team._memory["guessed wrong"] = True
        # Like any round that succeeds, this one has the ranks tell each other of errors again.
        team.exchange("beginning again")
    return write(copies.digests())


def digests_in_place(record: Record) -> tuple[dict[Leaf, str], dict[Leaf, str]]:
    """Give a digest of all the bytes of each copy, and bring none from its device for that.

    The first are fingerprints, of what is on a device or omitted. The second are hashes.
    """
    copies = _Copies(record)
    sums = copies.fingerprints()
    return sums, {leaf: digest for leaf, digest in copies.digests().items() if leaf not in sums}


class _NotReplicas(Exception):
    """Copies whose samples were equal have turned out to differ. Every rank raises it."""


class _Copies:
    """The arrays of one rank that no framework vouches for, and what is known of their bytes."""

    def __init__(self, record: Record) -> None:
        self._arrays = {
            leaf: leaf.array
            for leaf in record.leaves.values()
            if leaf.array and not leaf.array.distributed and leaf.tied_to is None
        }
        self._digests = {leaf: leaf.fingerprint for leaf in self._arrays if leaf.fingerprint}
        self._reading = Lock()

    def fingerprints(self) -> dict[Leaf, str]:
        """Have the devices sum their arrays. Give those sums, and those of omitted leaves."""
        started = {
            leaf: array.start_fingerprint(array.boxes[0])
            for leaf, array in self._arrays.items()
            if leaf not in self._digests and leaf.nbytes and len(array.boxes) == 1
        }
        self._digests |= {leaf: fingerprint([wait()]) for leaf, wait in started.items() if wait}
        return dict(self._digests)

    def digests(self) -> dict[Leaf, str]:
        """Give a digest of all the bytes of each."""
        with self._reading:
            self._read([leaf for leaf in self._arrays if leaf not in self._digests])
        return self._digests

    @contextmanager
    def proved_meanwhile(self, team: Team) -> Iterator[dict[Leaf, str]]:
        """Give digests, of samples for the large ones. The team's next `gather` checks those."""
        unread = [leaf for leaf in self._arrays if leaf not in self._digests]
        self._read([leaf for leaf in unread if leaf.nbytes < _SAMPLED_FROM])
        samples = {
            leaf: _digest_of_sample(self._arrays[leaf])
            for leaf in unread
            if leaf.nbytes >= _SAMPLED_FROM
        }
        guesses = self._digests | samples
        reader = Thread(target=self._read_ahead, name="relume-replicas")
        team._before_commit = lambda: self._require_proof(samples, team)
        try:
            # Python starts no thread while it exits. The proof then reads for itself.
            with suppress(RuntimeError):
                if samples:
                    reader.start()
            yield guesses
        finally:
            team._before_commit = None
            if reader.is_alive():
                reader.join()

    def _read_ahead(self) -> None:
        # The proof meets any error again, on a thread that can tell the other ranks.
        with suppress(Exception):
            self.digests()

    def _require_proof(self, samples: dict[Leaf, str], team: Team) -> None:
        digests = self.digests()
        claims = [(leaf.name, sample, digests[leaf]) for leaf, sample in samples.items()]
        verdict, _ = team._round("comparing replicas", msgspec.msgpack.encode(claims), _compare)
        if verdict:
            raise _NotReplicas(verdict.decode())

    def _read(self, leaves: list[Leaf]) -> None:
        boxes = {leaf: _chunks(self._arrays[leaf]) for leaf in leaves}
        parts = [(leaf, self._arrays[leaf], box) for leaf in leaves for box in boxes[leaf]]
        checksums: dict[tuple[Leaf, Box], str] = {}

        def digest(task: list[_Part]) -> None:
            for leaf, array, box in task:
                checksums[leaf, box] = checksum([array.get(box)])

        run_in_threads(digest, _tasks(parts), min(usable_cores(), _MAX_THREADS))
        for leaf, own in boxes.items():
            text = "".join([checksums[leaf, box] for box in own])
            self._digests[leaf] = xxh3_64_hexdigest(text.encode())


def _compare(payloads: Sequence[bytes]) -> Answer:
    """Name a leaf that has one sample and two digests, if there is one."""
    digests: dict[tuple[str, str], str] = {}
    for payload in dict.fromkeys(payloads):
        for name, sample, digest in msgspec.msgpack.decode(payload, type=list[_Claim]):
            if digests.setdefault((name, sample), digest) != digest:
                return Answer(f"the copies of {name!r} differ".encode())
    return Answer(b"")


def _digest_of_sample(array: Array) -> str:
    parts = [
        part
        for box in array.boxes
        for start in sorted({0, box.size // 2, max(0, box.size - _SAMPLED_ELEMENTS)})
        for part in box.span(start, min(box.size, start + _SAMPLED_ELEMENTS))
    ]
    return checksum_of(array, parts)


def _chunks(array: Array) -> list[Box]:
    elements = max(1, _BYTES_IN_A_TASK // array.dtype.itemsize)
    return [part for box in array.boxes for part in box.split(elements)]


def _tasks(parts: list[_Part]) -> list[list[_Part]]:
    """Put small parts together, since a task for each would cost more than its digest."""
    tasks: list[list[_Part]] = []
    room = 0
    for leaf, array, box in parts:
        if room <= 0:
            tasks.append([])
            room = _BYTES_IN_A_TASK
        tasks[-1].append((leaf, array, box))
        room -= box.size * leaf.dtype.itemsize
    return tasks
