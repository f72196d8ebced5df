"""The orders find a race of a few instructions, and let code that takes a lock through."""

from threading import Lock

import pytest

from relume_conformance._harness.threads import orders


class Racing:
    total = 0

    def add(self):
        self.total += 1


class Locking(Racing):
    lock = Lock()

    def add(self):
        with self.lock:
            super().add()


@pytest.mark.parametrize(("kind", "totals"), [(Racing, {1, 2}), (Locking, {2})])
def test_an_update_is_lost_only_without_a_lock(kind, totals):
    def total(order):
        counter = kind()
        order.run(counter.add, counter.add)
        return counter.total

    assert set(map(total, orders(kind()))) == totals
