"""`moray run-batch`."""

import argparse
from pathlib import Path
from typing import Any

from moray.cli.flags import add_flags, read_config
from moray.config.serve import ServeConfig
from moray.errors import MorayError


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "run-batch",
        help="answer a file of requests in OpenAI's batch format",
        description="It takes the settings of `moray serve`; those about HTTP, metrics and logs have no effect.",
    )
    parser.add_argument("-i", "--input-file", required=True, metavar="FILE", help="The requests, as JSONL.")
    parser.add_argument(
        "-o",
        "--output-file",
        required=True,
        metavar="FILE",
        help="For the results. If an earlier run of this job left it unfinished, the job goes on from there.",
    )
    add_flags(parser, ServeConfig)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    config = read_config(arguments, ServeConfig)
    config.speculative_config.check_for_server()
    source, target = _local(arguments.input_file, "--input-file"), _local(arguments.output_file, "--output-file")
    from moray.batch.job import run_batch

    run_batch(config, source, target)


def _local(name: str, flag: str) -> Path:
    if "://" in name:
        raise MorayError(f"{flag} takes a file on this machine, and no URL")
    return Path(name).expanduser()
