"""`moray drain`."""

import argparse
import json
from typing import Any

from moray.config.engine import EngineConfig
from moray.errors import MorayError


def register(subparsers: Any) -> None:
    summary = "before a cluster or a node goes down: refuse new requests, and wait for the open ones"
    parser = subparsers.add_parser("drain", help=summary, description=f"{summary}. Only a restart undoes it.")
    parser.add_argument("--ray-address", default="auto", metavar="ADDRESS", help="default: this machine's cluster")
    parser.add_argument("--this-node", action="store_true", help="only the ingress replicas on this node")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from moray.actors.cluster.connection import connect
    from moray.api.serve.drain import drain

    with connect(EngineConfig(model="none", ray_address=args.ray_address or "auto")):
        left = drain(this_node=args.this_node)
    if args.json:
        print(json.dumps({"open_requests": left}))
    if left:
        raise MorayError(f"{left} requests were still open at --shutdown-timeout")
    if not args.json:
        print("Drained: no request is open.")
