"""Serve Prometheus metrics of this machine's GPUs, and of every model on them."""

import argparse
import sys

from ortrocm.errors import OrtRocmError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=9746, help="default: 9746; 0 takes a free one")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")


def execute(arguments: argparse.Namespace) -> int:
    host, port = arguments.host, arguments.port
    if not 0 <= port <= 65535:
        raise ValueError(f"--port {port} is not between 0 and 65535.")
    try:
        from ortrocm.metrics import Collector
    except ImportError as error:
        raise OrtRocmError(str(error)) from error
    from prometheus_client import CollectorRegistry, start_http_server

    registry = CollectorRegistry()
    registry.register(Collector())
    try:
        server, thread = start_http_server(port, host, registry)
    except OSError as error:
        raise OrtRocmError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Change --port or --host."
        ) from error
    address = f"[{host}]" if ":" in host else host
    print(f"ortrocm: serving http://{address}:{server.server_port}/metrics", file=sys.stderr)
    thread.join()
    return 0
