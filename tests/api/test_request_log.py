"""Request ids, the access log and the count of requests, in front of scripted ranks."""

import asyncio
import json
import logging
import re
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import pytest

from moray import logs
from moray.api import request_log
from moray.api.serve.listener import Listener, bind
from moray.config.observability import LoggingConfig
from moray.config.serve import ServeConfig
from moray.errors import MorayError
from tests.api.stage import CHAT, COMPLETIONS, HI, Client, finish_reading
from tests.server import wait_until

ID = "X-Request-Id"
STAMP = r"\d{4}-\d\d-\d\dT[\d:.]{12}Z"


class Log:
    def __init__(self, capsys):
        self._capsys, self._text = capsys, ""

    @property
    def text(self):
        self._text += self._capsys.readouterr().err
        return self._text

    @property
    def records(self):
        return [json.loads(line) for line in self.text.splitlines()]

    def of(self, request_id):
        (record,) = wait_until(lambda: [record for record in self.records if record.get("id") == request_id], 10, 0.01)
        return record


@pytest.fixture
def log(capsys):
    undo = logs.configure(LoggingConfig(formatter="json", log_level="debug"), "ingress")
    yield Log(capsys)
    logs.configure(LoggingConfig(), "")()
    undo()


def ask(stage, log, path, body=None, headers=None, method=None):
    return log.of(stage.send(path, body, headers, method).headers[ID])


def some(record, expected):
    return {key: record.get(key) for key in expected} == expected


def test_an_id_is_echoed_or_made_on_every_kind_of_response(stage_of):
    stage, key = stage_of(api_key="k"), {"x-api-key": "k"}
    for path, body, headers in [
        (COMPLETIONS, {"prompt": "a", "stream": True}, key),
        (COMPLETIONS, {"prompt": []}, key),
        (COMPLETIONS, {}, {}),
        ("/nowhere", None, key),
        ("/health", None, {"Origin": "http://other.test"}),
    ]:
        assert stage.send(path, body, headers | {ID: "trace-1"}).headers.get_all(ID) == ["trace-1"]
    made = {stage.send("/health", None, {ID: sent}).headers[ID] for sent in ("", "a b", "x" * 129, "é")}
    assert len(made) == 4 and all(re.fullmatch("[0-9a-f]{32}", one) for one in made)


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_has_the_replys_own_figures(stage, log, stream):
    stage.say("Hello there")
    body = {"messages": HI, "n": 2}
    usage = stage.post(CHAT, **body)["usage"]
    line = ask(stage, log, CHAT + "?key=secret", body | {"stream": stream})
    assert some(line, {"level": "INFO", "method": "POST", "path": CHAT, "status": 200, "finish": "stop", "rank": "0"})
    assert (line["prompt_tokens"], line["output_tokens"]) == (usage["prompt_tokens"], usage["completion_tokens"])
    assert line["queue"] <= line["prefill"] <= line["ttft"] <= line["seconds"] and line["client"] == "127.0.0.1"
    assert "secret" not in log.text


def test_each_failure_is_explained_and_counted_by_its_outcome(stage_of, log):
    def fail(request, output):
        if output:
            raise MorayError("the logits are not finite")
        return 97

    stage = stage_of(max_num_seqs=1, max_queued_requests=0, max_model_len=64)
    line = ask(stage, log, COMPLETIONS, {"prompt": "a", "top_p": 9})
    assert some(line, {"status": 400, "error": "invalid_request", "param": "top_p"})
    line = ask(stage, log, COMPLETIONS, {"prompt": [5] * 99})
    assert line["error"] == "context_length_exceeded" and "64" in line["detail"]
    assert some(ask(stage, log, "/v1/models/other"), {"status": 404, "error": "model_not_found"})
    assert ask(stage, log, "/nowhere", method="PROPFIND")["status"] == 404

    stage.ranks[0].held = True
    with stage.open(COMPLETIONS, prompt="a", stream=True):
        wait_until(lambda: stage.running)
        assert some(ask(stage, log, COMPLETIONS, {"prompt": "a"}), {"status": 429, "error": "queue_full"})
    wait_until(lambda: any(some(line, {"status": 499, "finish": "abort"}) for line in log.records))
    stage.ranks[0].held = False

    stage.say(fail)
    answer = stage.send(COMPLETIONS, {"prompt": "a", "stream": True})
    expected = {"level": "WARNING", "status": 500, "detail": "the logits are not finite", "output_tokens": 1}
    assert answer.status == 200 and some(log.of(answer.headers[ID]), expected)

    stage.send("/health")
    assert stage.api.request_log.take_tally().counts == {
        (COMPLETIONS, "POST", 400): 2,
        ("/v1/models/{name}", "GET", 404): 1,
        ("none", "other", 404): 1,
        (COMPLETIONS, "POST", 429): 1,
        (COMPLETIONS, "POST", 499): 1,
        (COMPLETIONS, "POST", 500): 1,
    }
    assert "/health" not in log.text


def test_polling_the_status_is_a_probe_unless_the_key_is_wrong(stage_of, log):
    stage = stage_of(api_key="k")
    assert stage.send("/moray/status", None, {"x-api-key": "k"}).status == 200
    assert ask(stage, log, "/moray/status", None, {"x-api-key": "guess"})["status"] == 401
    assert len(log.records) == 1
    assert stage.on_loop(stage.api.request_log.take_tally).counts == {("/moray/status", "GET", 401): 1}


def test_a_crash_has_an_id_and_a_line(stage, log, monkeypatch):
    monkeypatch.setattr(stage.api, "_model_card", lambda name: 1 / 0)
    assert some(ask(stage, log, "/v1/models"), {"status": 500, "detail": "ZeroDivisionError"})


def test_a_request_that_lost_its_rank_says_so(stage_of, log):
    stage = stage_of(ranks=2)
    stage.ranks[0].held = True
    connection = stage.open(COMPLETIONS, prompt="a", max_tokens=3)
    wait_until(lambda: stage.ranks[0].running)
    stage.on_loop(stage.ranks[0].die)
    assert some(log.of(finish_reading(connection).headers[ID]), {"status": 200, "rank": "1", "rank_losses": 1})


def test_no_prompt_and_no_key_is_logged_even_where_the_reply_quotes_it(stage_of, log):
    stage, key = stage_of(api_key="private-key"), {"Authorization": "Bearer private-key"}
    said = [{"role": "user", "content": "private"}]
    tool = {"type": "function", "function": {"name": "f"}}
    choice = {"type": "function", "function": {"name": "private"}}
    stage.say("private")
    for body in [
        {"messages": said, "user": "private"},
        {"messages": said, "model": "private"},
        {"messages": said, "tools": [tool], "tool_choice": choice},
        {"messages": said, "logit_bias": {"private": 1}},
        {"messages": said, "structured_outputs": {"grammar": "root ::= private"}},
        b'{"messages": private',
    ]:
        ask(stage, log, CHAT, body, key)
    assert ask(stage, log, CHAT, {}, {"x-api-key": "private-guess"})["error"] == "invalid_api_key"
    assert "private" not in log.text


def test_a_client_cannot_forge_a_line_of_text(stage, log):
    logs.configure(LoggingConfig(), "ingress")
    stage.send("/a%0d%0aINFO%20%1b[31m%e2%80%a8%c2%9b%22%20status=200", None, {ID: 'a"status=200'})
    line = wait_until(lambda: log.text)
    assert line.isascii() and line[:-1].isprintable()
    assert re.fullmatch(
        rf'{STAMP} INFO ingress: request id=".*" method=GET path=".*" status=404 \S+ client=\S+\n', line
    )


@pytest.mark.parametrize(
    ("flags", "logged"),
    [
        ({"disable_uvicorn_access_log": True}, []),
        ({"uvicorn_log_level": "Warning"}, []),
        ({"disable_access_log_for_endpoints": "/a, /version"}, ["/b"]),
    ],
)
def test_what_is_not_logged_is_still_counted(stage_of, log, flags, logged):
    stage = stage_of(**flags)
    assert stage.send("/version").json["version"]
    stage.send("/b")
    assert stage.on_loop(stage.api.request_log.take_tally).counts.total() == 2
    assert [record["path"] for record in log.records] == logged


def test_the_level_flag_takes_any_case_and_overrides_the_config():
    settings = {"model": "m", "logging_config": '{"log_level": "DEBUG", "formatter": "json"}'}
    assert ServeConfig.parse(settings).log_settings == LoggingConfig(formatter="json", log_level="debug")
    assert ServeConfig.parse(settings, {"log_level": "ERROR"}).log_settings.log_level == "error"


def test_tracebacks_and_other_processes_lines_become_lines_of_the_log(log):
    ours = '{"time": "2026-01-02T03:04:05.678Z", "level": "INFO", "source": "rank", "message": "as it is"}'
    for line in (ours, "\x1b[33mNCCL INFO ring\x1b[0m", "", "Segmentation fault"):
        logs.relay(line, "RankActor")
    logging.getLogger("moray").error("broke", exc_info=ValueError("a\nb"))
    assert [(record["level"], record["source"], record["message"]) for record in log.records] == [
        ("INFO", "rank", "as it is"),
        ("INFO", "RankActor", "NCCL INFO ring"),
        ("WARNING", "RankActor", "Segmentation fault"),
        ("ERROR", "ingress", "broke"),
    ]
    logs.configure(LoggingConfig(), "ingress")
    logging.getLogger("moray").error("broke\x1b", exc_info=ValueError("a\nb"))
    lines = [re.sub(STAMP, "", line) for line in log.text.splitlines()[4:]]
    assert lines == [" ERROR ingress: broke\\x1b", " ERROR ingress: ValueError: a", " ERROR ingress: b"]


def test_a_log_that_cannot_be_written_fails_no_request_and_loses_no_count(stage, log, monkeypatch, caplog):
    with Path("/dev/full").open("wb", buffering=0) as full:
        monkeypatch.setattr("sys.stderr", SimpleNamespace(write=lambda text: full.write(text.encode())))
        assert [stage.send("/version").status for _ in range(2)] == [200, 200]
        assert stage.on_loop(stage.api.request_log.take_tally).counts == {("/version", "GET", 200): 2}
        monkeypatch.undo()
    assert not caplog.records


def test_under_kuberay_a_line_reaches_the_container_too_or_the_log_says_why_not(log, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", "ray start")
    monkeypatch.setattr(logs, "CONTAINER_STDERR", container := tmp_path / "stderr")
    logs.configure(LoggingConfig(), "rank")
    assert "`kubectl logs` will lack this process's lines" in log.text
    container.touch()
    for source in ("server", "rank"):
        undo = logs.configure(LoggingConfig(), source)
        logging.getLogger("moray").info("é", extra=logs.fields(empty="", plain=1))
        undo()
    assert re.fullmatch(rf'{STAMP} INFO rank: é empty="" plain=1\n', container.read_text())
    assert log.text.endswith(container.read_text())


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "rounds"), [(128, 100), (16, 300)])
def test_logging_adds_little_to_the_cost_of_a_token(stage, tmp_path, monkeypatch, tokens, rounds):
    """CPU time of the ingress's thread, less the scripted rank's, for 32 streams of one token a chunk.

    The baseline has no request log at all: no id, no count and no line. Prints its figures under `-s`.
    """
    with monkeypatch.context() as patch:
        patch.setattr(stage.api.request_log, "around", lambda app: app)
        routes = stage.api.asgi()

    def bare(scope, receive, send):
        scope[request_log.RECORD] = request_log.RequestRecord("", "", time.monotonic())
        return routes(scope, receive, send)

    sockets = [bind("127.0.0.1", 0, shared=False) for _ in range(2)]
    listeners = [stage.on_loop(Listener, *pair) for pair in zip((bare, stage.api.asgi()), sockets, strict=True)]
    rank, step, in_rank = stage.ranks[0], stage.ranks[0]._step, [0.0]

    def timed_step(request, output):
        began = time.thread_time()
        result = step(request, output)
        in_rank[0] += time.thread_time() - began
        return result

    stage.say(lambda request, output: 97)
    rank.lockstep, rank._step = True, timed_step

    def cost(client):
        rank.held = True
        began = stage.on_loop(time.thread_time) - in_rank[0]
        streams = [client.open(COMPLETIONS, prompt="a", max_tokens=tokens, stream=True) for _ in range(32)]
        wait_until(lambda: stage.running == 32, interval=0.002)
        rank.held = False
        wait_until(lambda: not stage.dispatcher.jobs, interval=0.05)
        used = stage.on_loop(time.thread_time) - in_rank[0] - began
        assert all(finish_reading(stream).data.count(b"data: ") >= tokens for stream in streams)
        return used / (32 * tokens)

    without, with_log = (Client(f"http://127.0.0.1:{socket.getsockname()[1]}") for socket in sockets)
    monkeypatch.setattr(logging.root, "handlers", [])  # pytest's own would format each record twice more
    with (tmp_path / "log").open("w") as file, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", file)
        undo = logs.configure(LoggingConfig(), "ingress")
        pairs = []
        for _ in range(rounds):  # in both orders, since the one that goes first finds other caches
            pairs += [(cost(without), cost(with_log)), (cost(with_log), cost(without))[::-1]]
        undo()
    for listener in listeners:
        asyncio.run_coroutine_threadsafe(listener.close(), stage.loop).result()
    assert len((tmp_path / "log").read_text().splitlines()) == 2 * rounds * 32
    ratios = sorted(on / off - 1 for off, on in pairs)
    growth, spread = median(ratios), round(len(ratios) ** 0.5)
    print(f"\n{tokens} tokens a reply: {1e6 * median(off for off, _ in pairs):.1f} us a token, {growth:+.1%} with it")
    print(f"95% interval of that median: {ratios[rounds - spread]:+.1%} to {ratios[rounds + spread]:+.1%}")
    assert growth < 0.05
