"""Expert groups as plain processes. They fork from one that has imported torch, so they start in a moment."""

import faulthandler
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
import traceback
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import torch
from ray import cloudpickle

from moray.comm.group import Group, PeerLost, find_store, host_store
from moray.config.engine import EngineConfig
from moray.doctor.facts import local_hardware
from moray.engine.inbox import Abort, Inspect, Stop, Submit
from moray.engine.progress import Progress
from moray.engine.setup.library_checks import check_library, open_transport
from moray.engine.setup.preflight import choose_backends
from moray.engine.worker import Worker
from moray.messages.groups import RankAssignment
from moray.messages.requests import Grammar, Request
from moray.messages.sampling import SamplingParams
from moray.models.registry import StoredModel

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preload"])
PATIENCE = 180


def _guarded(results, rank, payload, *arguments):
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_HOSTID=f"rank{rank}")
    try:
        results.put((rank, "returned", cloudpickle.dumps(cloudpickle.loads(payload)(rank, results, *arguments))))
    except BaseException:
        results.put((rank, "raised", cloudpickle.dumps(traceback.format_exc())))
    threading.Event().wait()  # until the test ends it, so that no peer loses a connection early


class _Processes:
    def __init__(self, size, main, *arguments):
        self.results, self._early, self._killed = CONTEXT.Queue(), [], set()
        payload = cloudpickle.dumps(main)
        self.processes = [
            CONTEXT.Process(target=_guarded, args=(self.results, rank, payload, *arguments), daemon=True)
            for rank in range(size)
        ]
        for process in self.processes:
            process.start()

    def next(self):
        for _ in range(PATIENCE):
            try:
                rank, kind, payload = self._early.pop(0) if self._early else self.results.get(timeout=1)
            except queue.Empty:
                assert all(one.is_alive() for one in set(self.processes) - self._killed), "a rank's process died"
                continue
            if kind == "raised":
                raise AssertionError(f"rank {rank} raised:\n{cloudpickle.loads(payload)}")
            return rank, kind, cloudpickle.loads(payload)
        raise AssertionError("the ranks hang")

    def kill(self, rank):
        """Not while it writes to the queue that all share."""
        while not self.results._wlock.acquire(timeout=0.1):  # its holder waits for the pipe to empty
            self._early.append(self.results.get())
        self.processes[rank].kill()
        self.processes[rank].join()
        self.results._wlock.release()
        self._killed.add(self.processes[rank])

    def close(self):
        if sys.exception():  # show where each rank is
            for process in filter(CONTEXT.Process.is_alive, self.processes):
                os.kill(process.pid, signal.SIGUSR1)
            time.sleep(0.2)
        for process in self.processes:
            process.kill()
            process.join()


def on_ranks(size, function, device="cpu"):
    """The result of `function(group)` on each rank of a new group."""
    _store, location = host_store("127.0.0.1")

    def main(rank, _):
        with torch.inference_mode():
            return function(Group(find_store(location, 60), rank, size, torch.device(device), 60))

    processes = _Processes(size, main)
    try:
        return [value for _, _, value in sorted((processes.next() for _ in range(size)), key=lambda item: item[0])]
    finally:
        processes.close()


def request(prompt, max_tokens=8, *, seed=0, stop_ids=(), output=(), grammar=None, **params):
    """Greedy and with logprobs, unless told otherwise."""
    params = SamplingParams(**{"temperature": 0, "logprobs": 0} | params)
    tokens = [*prompt, *output]
    grammar = grammar and Grammar(grammar, "structured_outputs")
    return Request(uuid.uuid4().hex, tokens, len(prompt), max_tokens, seed, frozenset(stop_ids), params, grammar)


class Result(list):
    """A request's outputs."""

    @property
    def tokens(self):
        return [output.token for output in self if output.token is not None]

    @property
    def logprobs(self):
        return [output.logprobs.chosen for output in self]


class Engines:
    """One expert group's engines. On each rank, `before(rank)` runs before start-up and `after(engine)` after it.

    `make_worker` takes the arguments of `Worker`.
    """

    def __init__(self, folder, ranks=1, *, before=None, after=None, placement=None, make_worker=Worker, **flags):
        flags = {"model": str(folder), "device": "cpu", "data_parallel_size": ranks} | flags
        config = EngineConfig.parse({"kv_cache_memory_bytes": 1 << 25} | flags).settle(0)
        ranks, self._stride = config.ranks, config.tensor_parallel_size
        self._store, location = host_store("127.0.0.1")
        self._first_store, first_location = host_store("127.0.0.1")
        self._commands = [CONTEXT.Queue() for _ in range(ranks)]
        self._outputs = defaultdict(Result)
        self._config, self._living, self._generation = config, list(range(ranks)), 0

        def main(rank, results, commands):
            def send(kind, value):
                results.put((rank, kind, cloudpickle.dumps(value)))

            def obey():
                while True:
                    cloudpickle.loads(commands[rank].get())(engine, send)

            def publish(report):
                if report.outputs:
                    send("outputs", report)

            def wake_peers(step):
                for peer in set(range(ranks)) - {rank}:
                    commands[peer].put(cloudpickle.dumps(lambda engine, _: engine.inbox.wake(step)))

            if before:
                before(rank)
            device = torch.device("cuda:0" if config.device == "cuda" else "cpu")
            model = StoredModel(config)
            backends = choose_backends(config, local_hardware(config.device, ranks), model)
            assignment = RankAssignment(config, rank, backends, placement, ranks)
            for name in backends.checks:
                check_library(assignment, model, name, device)
            early = backends.opens_early
            transport = open_transport(assignment, model, first_location, device, PATIENCE) if early else None
            worker = make_worker(assignment, model, device, Progress(), transport)
            info, engine = worker.join(assignment, 0, location), worker.engine
            engine.worker, engine.orders = worker, queue.SimpleQueue()
            if after:
                with torch.inference_mode():
                    after(engine)
            threading.Thread(target=obey, daemon=True).start()
            send("started", info)
            outbox = SimpleNamespace(publish=publish, wake_peers=wake_peers)
            while True:
                with suppress(PeerLost):
                    worker.serve(outbox)
                worker.leave()
                send("left", worker.inventory())
                changes, generation, store = engine.orders.get()
                info = worker.join(replace(assignment, committed=True, **changes), generation, store)
                if after:
                    with torch.inference_mode():
                        after(engine)
                send("started", info)

        self._processes = _Processes(ranks, main, self._commands)
        self.pids = [process.pid for process in self._processes.processes]
        try:
            self.info, *_ = (self._expect("started") for _ in range(ranks))
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._processes.close()

    def submit(self, requests, rank=0):
        self._send(rank, lambda engine, _: engine.inbox.post(Submit(requests)))

    def abort(self, ids, rank=0):
        self._send(rank, lambda engine, _: engine.inbox.post(Abort(ids)))

    def regroup(self, kill, table, lent_bytes=0):
        """Kill these ranks, or with none stop the group, and have the rest form a new one with this placement."""
        generation, self._generation = self._generation, self._generation + 1
        self._living = [rank for rank in self._living if rank not in kill]
        for rank in kill:
            self._processes.kill(rank)
        for rank in self._living:
            self._send(
                rank, lambda engine, _: engine.worker.abort_group(generation) if kill else engine.inbox.post(Stop())
            )
        for _ in self._living:
            self._expect("left")
        self._store, location = host_store("127.0.0.1")
        for place, rank in enumerate(self._living):
            changes = {"config": self._config.for_group(len(self._living)), "rank": place, "placement": table}
            changes |= {"short": len(self._living) < len(self.pids), "lent_bytes": lent_bytes}
            order = changes, self._generation, location
            self._send(rank, lambda engine, _, order=order: engine.orders.put(order))
        self.info, *_ = (self._expect("started") for _ in self._living)

    def call(self, function, rank=0):
        """The result of `function(engine)` on that rank's engine thread."""
        return self.ask(Inspect, function, rank=rank)

    def ask(self, kind, *arguments, rank=0):
        """That rank's reply to the query `kind(*arguments)`."""

        def post(engine, send):
            def answer(reply):
                if error := reply.exception():
                    send("raised", "".join(traceback.format_exception(error)))
                else:
                    send("answer", reply.result())

            query = kind(*arguments)
            query.reply.add_done_callback(answer)
            engine.inbox.post(query)

        self._send(rank, post)
        return self._expect("answer")

    def outputs(self, request, count=None):
        """Waits for its end, or for `count` outputs."""
        outputs = self._outputs[request.id]
        while not (outputs and outputs[-1].finish) and (count is None or len(outputs) < count):
            self._expect("outputs")
        return outputs

    def generate(self, requests, rank=None):
        """Dealt out over the replicas, or all on one rank."""
        leaders = range(0, len(self._commands), self._stride) if rank is None else [rank]
        for index, leader in enumerate(leaders):
            self.submit(requests[index :: len(leaders)], leader)
        return [self.outputs(item) for item in requests]

    def _send(self, rank, command):
        self._commands[rank].put(cloudpickle.dumps(command))

    def _expect(self, wanted):
        while True:
            _, kind, value = self._processes.next()
            if kind == "outputs":
                for output in value.outputs:
                    self._outputs[output.id].append(output)
            if kind == wanted:
                return value
