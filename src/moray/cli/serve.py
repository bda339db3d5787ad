"""`moray serve`."""

import argparse
import logging
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from moray import logs
from moray.cli import dry_run
from moray.cli.flags import add_flags, read_config
from moray.cli.stopping import EndingSignals, failing_on
from moray.config.serve import ServeConfig
from moray.errors import MorayError
from moray.messages.status import describe_backends
from moray.metrics.build import build_info

log = logging.getLogger(__name__)


def register(commands: Any) -> None:
    parser = commands.add_parser("serve", help="serve a model over the OpenAI API")
    add_flags(parser, ServeConfig)
    dry_run.add_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.dry_run:
        dry_run.run(read_config(arguments, ServeConfig), arguments)
        return
    with logs.held() as early:
        config = read_config(arguments, ServeConfig)
    config.speculative_config.check_for_server()
    misplaced = ["--json"] if arguments.json else dry_run.cluster_flags(arguments)
    if misplaced:
        raise MorayError(f"{misplaced[0]} goes with --dry-run")
    with ExitStack() as running:
        running.callback(logs.configure(config.log_settings, "server"))
        signals = running.enter_context(EndingSignals(config.shutdown_timeout))
        log.info("Moray %s is starting %s", build_info()["version"], config.model)
        for record in early:
            log.handle(record)
        try:
            _serve(config, signals)
        except MorayError as error:
            if config.log_settings.formatter == "text":
                raise
            log.critical("%s", error)
            raise SystemExit(1) from None
        log.info("Stopped")


def _serve(config: ServeConfig, signals: EndingSignals) -> None:
    from moray.actors.cluster.connection import connect, full_disk, private_ray_fault
    from moray.api.serve.launch import Server
    from moray.engine.setup.preflight import preflight_here

    logs.adopt("huggingface_hub", "transformers")
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    private = config.ray_address is None
    if private:
        commit = preflight_here(config).model.files.pin.commit
        config = config.model_copy(update={"revision": commit})  # so that what was checked is what is served
    server = Server(config)
    with suppress(KeyboardInterrupt), ExitStack() as running:
        log.info("%s", "Starting Ray" if private else f"Joining Ray at {config.ray_address}")
        running.enter_context(connect(config))
        if private:
            running.enter_context(failing_on(private_ray_fault, full_disk))
        signals.in_order = not private  # on a cluster that stays, a half-made application must be deleted
        running.enter_context(server)
        signals.in_order = True
        status = _show_progress(server.status, console, config.log_settings.formatter == "text")
        server.wait_ready()
        for line in _describe(status).splitlines():
            log.info("%s", line)
        with suppress(KeyboardInterrupt):
            log.info("Serving %s at %s", config.model, config.url)
            while True:
                time.sleep(3600)
        if signals.received == signal.SIGTERM and (left := server.drain()):
            log.warning("Ending %d requests that are still open at --shutdown-timeout.", left)


def _show_progress(read_status: Callable[[], dict[str, Any]], console: Console, for_people: bool) -> dict[str, Any]:
    """A bar for each rank, or in a log a line for each of its phases, until the ranks serve."""
    bars: dict[int, TaskID] = {}
    shown: dict[int, str] = {}
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    drawn = for_people and console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=not drawn) as progress:
        while (status := read_status())["state"] not in ("serving", "failed"):
            for rank in (rank for group in status["groups"] for rank in group["ranks"]):
                number, text = rank["rank"], f"rank {rank['rank']} on {rank['device']}: {rank['phase']}"
                if number not in bars:
                    bars[number] = progress.add_task(text, total=1.001)  # a full bar would stop its clock
                progress.update(bars[number], description=text, completed=rank["progress"])
                if not drawn and shown.get(number) != text:
                    log.info("%s", text)
                shown[number] = text
            time.sleep(0.25)
    if status["state"] == "failed":
        raise MorayError(status["error"])
    return status


def _describe(status: dict[str, Any]) -> str:
    groups = status["groups"]
    kinds = Counter(
        f"{len(group['ranks'])} ranks; {describe_backends(group)}; {group['graphs']} CUDA graphs" for group in groups
    )
    tokens = min(group["kv_cache_tokens"] for group in groups)
    return (
        "\n".join(f"{count} x {kind}" for kind, count in kinds.items())
        + f"; {tokens:,} KV tokens a rank; requests of up to {status['max_model_len']:,} tokens"
    )
