"""Makes `os.fork` safe while other threads use the C objects.

A child process has only the thread that forked. A lock that another thread held would stay taken there for ever, and
the object behind it half changed. So a fork waits until no call is under way.
"""

import os
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol


class Forkable(Protocol):
    def _between_calls(self) -> AbstractContextManager[object]: ...

    def _forget_other_threads(self) -> None: ...


_objects: "weakref.WeakSet[Forkable]" = weakref.WeakSet()
_objects_lock = threading.RLock()
_held = ExitStack()


def register(forkable: Forkable) -> None:
    with _objects_lock:
        _objects.add(forkable)


def _before() -> None:
    _held.enter_context(_objects_lock)
    for forkable in list(_objects):
        _held.enter_context(forkable._between_calls())


def _in_parent() -> None:
    _held.pop_all().close()  # Another thread may fork, and add to `_held`, as soon as the last lock is free.


def _in_child() -> None:
    with _held:
        for forkable in list(_objects):
            forkable._forget_other_threads()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
