"""What a rank sets up in its process before it imports torch."""

import asyncio
import ctypes
import os
import sys
import threading

import pytest

from moray.actors.rank.engine_thread import EngineThread
from moray.actors.rank.process import RankProcess
from moray.config.engine import EngineConfig
from moray.engine.stack import STACK_BYTES


@pytest.mark.parametrize(
    ("device", "given", "expected"),
    [
        ("cuda", None, ("PASSIVE", None)),
        ("cuda", "ACTIVE", ("ACTIVE", None)),
        ("cpu", None, (None, "10000")),
        ("cpu", "ACTIVE", ("ACTIVE", None)),
    ],
)
def test_a_ranks_idle_threads_soon_sleep_unless_the_user_says_otherwise(monkeypatch, device, given, expected):
    monkeypatch.setattr(os, "environ", {"OMP_WAIT_POLICY": given} if given else {})
    monkeypatch.setattr(sys, "setswitchinterval", lambda seconds: None)
    RankProcess(EngineConfig(model="unused", device=device))
    assert (os.environ.get("OMP_WAIT_POLICY"), os.environ.get("GOMP_SPINCOUNT")) == expected


def test_the_thread_that_computes_masks_has_more_stack_than_a_grammars_trial():
    def stack_bytes():
        libc, attributes, size = ctypes.CDLL(None), ctypes.create_string_buffer(256), ctypes.c_size_t()
        libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes)
        libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        return size.value

    async def ask():
        return await EngineThread(None).run(stack_bytes)

    assert asyncio.run(ask()) >= STACK_BYTES
