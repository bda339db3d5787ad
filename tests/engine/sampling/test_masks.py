"""Grammar masks are filled side by side, and without the engine's thread."""

import threading
import time
from types import SimpleNamespace

import pytest

from moray.engine.sampling.masks import SLOW_SECONDS, MaskFiller
from moray.errors import RequestError

PATIENCE = 60


def matcher(grammar, mask):
    return SimpleNamespace(grammar=grammar, mask=mask)


def test_after_a_slow_mask_requests_are_worked_on_at_once_and_fail_alone():
    both, refusal = threading.Barrier(2, timeout=PATIENCE), RequestError("too complex")

    def refuse():
        both.wait()
        raise refusal

    def meet():
        both.wait()
        return threading.get_ident()

    filler = MaskFiller()
    slow = matcher("slow", lambda: time.sleep(2 * SLOW_SECONDS))
    others = {1: matcher("a", meet), 2: matcher("b", refuse), 5: matcher("a", threading.get_ident)}
    filler.start({0: slow} | others, joining=True)
    filled = filler.finish()
    assert filled == {0: None, 1: filled[5], 2: refusal, 5: filled[1]}, "the sequences of a request share a thread"


def test_work_goes_on_between_start_and_finish_and_a_bug_is_not_lost():
    begun = threading.Event()
    filler = MaskFiller()
    filler.start({0: matcher("a", lambda: begun.set() or 1 / 0)}, joining=False)
    assert begun.wait(PATIENCE)
    with pytest.raises(ZeroDivisionError):
        filler.finish()
