"""The URLs at which clients reach each server and group."""

from typing import NamedTuple
from urllib.parse import urlsplit

from bridge.core.net import is_loopback
from bridge.routing.registry import Registry


class Addresses(NamedTuple):
    """The URLs that the page gives, and the members of each group."""

    urls: dict[str, list[str]]  # by the name of the mount. A bridge's only server has two
    members: dict[str, list[str]]  # likewise, for the groups
    are_local: bool  # they work only on the bridge's own machine


def addresses_of(servers: Registry, root: str) -> Addresses:
    """`root` is where callers are told to reach the bridge."""
    urls = {
        name: [f"{root}{prefix}/mcp" for prefix in servers.prefixes_of(mount)]
        for name, mount in servers.mounts.items()
    }
    members = {name: [server.name for server in group.servers] for name, group in servers.groups.items()}
    return Addresses(urls, members, root.startswith("unix:") or is_loopback(urlsplit(root).hostname or ""))
