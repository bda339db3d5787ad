"""How other threads reach the engine thread."""

import threading
from collections.abc import Callable


class Inbox:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._actions: list[Callable[[], None]] = []
        self._woken_for = -1

    def post(self, action: Callable[[], None]) -> None:
        """Run `action` on the engine thread before the next step."""
        with self._changed:
            self._actions.append(action)
            self._changed.notify()

    def wake(self, step: int) -> None:
        """A peer has begun this step. The number makes a late or repeated call harmless."""
        with self._changed:
            self._woken_for = max(self._woken_for, step)
            self._changed.notify()

    def run_actions(self) -> None:
        with self._changed:
            actions, self._actions = self._actions, []
        for action in actions:
            action()

    def wait(self, step: int) -> bool:
        """Sleep until an action is posted or a peer begins this step; True in the second case."""
        with self._changed:
            self._changed.wait_for(lambda: self._actions or self._woken_for >= step)
            return self._woken_for >= step
