"""Two threads that switch where the suite says, so that a race shows in every run.

Each order is one that the system's scheduler could have chosen, so none can fail a sound backend.
"""

import dis
import gc
import inspect
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Barrier, Condition, get_native_id
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
Point = tuple[int, int, int]
"""The `id` of some code, an offset in it, and how often its thread has come there."""

_MOST_POINTS = 800
_MOST_VISITS = 2
_POLL_SECONDS = 2e-4
_POLLS_ASLEEP = 3
_CONTAINERS = {"tarfile", "zipfile", "gzip", "bz2", "lzma", "_compression", "compression", "dbm"}
"""A reader may share one of their objects, which seek and then read for it."""
_SHARED = re.compile("CALL|BINARY_|FOR_ITER|CONTAINS_OP|BEFORE_WITH|.*_(ATTR|GLOBAL|DEREF|SUBSCR)")
_STOPS = {code for name, code in dis.opmap.items() if _SHARED.match(name)}
"""The instructions that may touch what another thread sees."""


def on_another_thread(call: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


class _Turns:
    """Lets one of two threads run at a time, unless it waits, perhaps for the other's lock."""

    def __init__(self) -> None:
        self._changed, self._both_are_here = Condition(), Barrier(2)
        self._ids, self._turn, self._is_alone = [0, 0], 0, False

    def enter(self, thread: int) -> None:
        self._ids[thread] = get_native_id()
        self._both_are_here.wait()
        with self._changed:
            self._changed.wait_for(lambda: thread == 0 or self._turn == 1 or self._is_alone)

    def give_way(self, thread: int) -> None:
        other, polls = 1 - thread, 0
        with self._changed:
            self._turn = other
            self._changed.notify()
        while polls < _POLLS_ASLEEP:
            with self._changed:
                if self._changed.wait_for(
                    lambda: self._turn == thread or self._is_alone, _POLL_SECONDS
                ):
                    return
            polls = 0 if _wants_a_core(self._ids[other]) else polls + 1

    def leave(self) -> None:
        with self._changed:
            self._is_alone = True
            self._changed.notify()


def _wants_a_core(native_id: int) -> bool:
    """Tell a thread that a busy machine holds up from one that sleeps. Only Linux says."""
    with suppress(OSError):
        status = Path(f"/proc/self/task/{native_id}/stat").read_bytes()
        return status.rpartition(b")")[2].split()[0] in (b"R", b"D")
    return False


def _ask_for_instructions() -> None:
    """Python 3.12 reports instructions only if some frame has asked before tracing starts.

    Call it while no thread is traced: early releases crash if an untraced frame asks meanwhile.
    """
    frame: Any = inspect.currentframe()
    frame.f_trace_opcodes = True


class InTurns:
    """An order in which two threads switch at each instruction in the packages of some objects."""

    def __init__(self, objects: Iterable[object]) -> None:
        self._modules = {kind.__module__ for value in objects for kind in type(value).__mro__}
        # Of relume itself, only the base classes are a part of the backend.
        self._packages = {module.partition(".")[0] for module in self._modules} - {"relume"}

    def __str__(self) -> str:
        return "as two threads take turns"

    def run(self, first: Callable[[], T], second: Callable[[], T]) -> list[T]:
        turns = _Turns()

        def run(thread: int, call: Callable[[], T]) -> T:
            turns.enter(thread)
            sys.settrace(self._tracer(thread, turns))
            try:
                return call()
            except Exception as error:
                error.add_note(str(self))
                raise
            finally:
                sys.settrace(None)
                turns.leave()

        _ask_for_instructions()
        # A finalizer would let threads switch inside `ast.parse`, which Python 3.11 cannot bear.
        gc.disable()
        try:
            with ThreadPoolExecutor(2) as pool:
                return list(pool.map(run, (0, 1), (first, second)))
        finally:
            gc.enable()

    def _tracer(self, thread: int, turns: _Turns) -> Any:
        visits = Counter[tuple[int, int]]()

        def enter(frame: FrameType, event: str, argument: object) -> Any:
            module = str(frame.f_globals.get("__name__"))
            by_instruction, by_line = self._is_own(module), self._stops_at_lines_of(module)
            if not (by_instruction or by_line):
                return None
            frame.f_trace = step  # Python 3.13 heeds the flags only once the frame has a tracer.
            frame.f_trace_opcodes, frame.f_trace_lines = by_instruction, by_line
            return step

        def step(frame: FrameType, event: str, argument: object) -> Any:
            if event == "opcode" and frame.f_code.co_code[frame.f_lasti] not in _STOPS:
                return step
            at = id(frame.f_code), frame.f_lasti
            visits[at] += 1
            if visits[at] <= _MOST_VISITS and self._stops(frame, (*at, visits[at])):
                turns.give_way(thread)
            return step

        return enter

    def _is_own(self, module: str) -> bool:
        return module in self._modules or module.partition(".")[0] in self._packages

    def _stops_at_lines_of(self, module: str) -> bool:
        return False

    def _stops(self, frame: FrameType, point: Point) -> bool:
        return True


class _Overtaken(InTurns):
    """An order in which the first thread stands still at one new point, while the second runs."""

    def __init__(self, objects: Iterable[object], tried: set[Point]) -> None:
        super().__init__(objects)
        self._tried, self.place = tried, ""

    def __str__(self) -> str:
        return f"as one of two threads stands still at {self.place or 'its end'}"

    def _tracer(self, thread: int, turns: _Turns) -> Any:
        return super()._tracer(thread, turns) if thread == 0 else None

    def _stops_at_lines_of(self, module: str) -> bool:
        return module.partition(".")[0] in _CONTAINERS

    def _stops(self, frame: FrameType, point: Point) -> bool:
        if self.place or point in self._tried:
            return False
        self._tried.add(point)
        self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        sys.settrace(None)
        return True


def orders(*objects: object) -> Iterator[InTurns]:
    """Give orders until each point has been tried. Run the same two calls in each, afresh."""
    yield InTurns(objects)
    tried: set[Point] = set()
    while len(tried) < _MOST_POINTS:
        yield (order := _Overtaken(objects, tried))
        if not order.place:
            return
