"""Reading the admin listeners of running bridges."""

import argparse
import os
from typing import TypeVar

import trio

from bridge.cli import terminal
from bridge.config import validate
from bridge.core.fetch import FetchError, fetch_json, trusting

T = TypeVar("T")

_DEFAULT = "http://127.0.0.1:8751"
_TOKEN = "MCP_BRIDGE_TOKEN"
_MAX_BYTES = 256 * 2**20


def add_options(parser: argparse.ArgumentParser) -> None:
    text = (
        f"the bridge's admin address, as a URL or unix:PATH; repeatable (default: {_DEFAULT}). "
        f"If ${_TOKEN} is set, it is sent as the bearer token"
    )
    parser.add_argument("--admin", action="append", metavar="URL", help=text)
    parser.add_argument("--ca-file", metavar="FILE", help="certificates to trust, in place of the system's")
    parser.add_argument("--json", action="store_true", help="print JSON")


def own_authorization() -> dict[str, str]:
    """The header with the user's token for a bridge, if the environment has one."""
    headers = {"authorization": f"Bearer {os.environ[_TOKEN].strip()}"} if os.environ.get(_TOKEN) else {}
    validate.headers(_TOKEN, headers)
    return headers


def read_all(
    arguments: argparse.Namespace, path: str, kind: type[T], if_absent: str = ""
) -> tuple[dict[str, T], int]:
    """Fetch `path` from each `--admin` address, and return the answers and the number of failures.

    Each failure is also reported on stderr. `if_absent` is the advice for a bridge that lacks the route.
    """
    addresses = list(dict.fromkeys(arguments.admin or [_DEFAULT]))
    headers = own_authorization()
    validate.ca_file("--ca-file", arguments.ca_file)
    found: dict[str, T] = {}

    async def read(address: str, url: str) -> None:
        socket = address.removeprefix("unix:") if address.startswith("unix:") else None
        try:
            found[address] = await fetch_json(
                "GET", url, kind, trusting(arguments.ca_file), socket, _MAX_BYTES, headers=headers
            )
        except FetchError as cause:
            advice = ("HTTP 404" in str(cause) and if_absent) or _advice(str(cause), bool(headers))
            terminal.remark(f"{address} {cause}. {advice}")

    async def read_each(urls: list[str]) -> None:
        async with trio.open_nursery() as nursery:
            for address, url in zip(addresses, urls, strict=True):
                nursery.start_soon(read, address, url)

    trio.run(read_each, [_root(address) + path for address in addresses])
    return {address: found[address] for address in addresses if address in found}, len(addresses) - len(found)


def _advice(failure: str, sent_token: bool) -> str:
    if "HTTP 401" in failure:
        return f"It refused ${_TOKEN}." if sent_token else f"Set ${_TOKEN}."
    if "HTTP 403" in failure:
        return "Is this caller in admin_allow, and this host name in allowed_hosts?"
    return "Is that a running bridge's admin_listen?"


def _root(address: str) -> str:
    if address.startswith("unix:"):
        return "http://localhost"
    url = address if "://" in address else f"http://{address}"
    validate.url("--admin", url, ", or unix:PATH")
    return url.removesuffix("/")
