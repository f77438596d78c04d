"""What `check` has to say of a server's names: against its tool filters and mirror, and in its groups."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from bridge.cli.probe import ProbeResult
from bridge.core.errors import Key, spelt
from bridge.core.settings import MEMBER_SEPARATOR, ServerSettings, Settings, ToolPatterns
from bridge.protocol.raw_json import read

_LONGEST_NAME = 64  # characters of a tool's name that model APIs take


def _listed(found: ProbeResult, method: str, key: str) -> list[str]:
    return [id for entry in found.lists.get(method, ()) if (id := read(entry, key, str)) is not None]


def filter_warnings(server: ServerSettings, found: ProbeResult) -> Iterator[str]:
    """A pattern that matches nothing is often misspelt, and in `deny` that leaves a tool open."""
    if "tools/list" not in found.lists:
        return
    tools = _listed(found, "tools/list", "name")
    mirror = server.next.mirror if server.next else False
    for name in () if isinstance(mirror, bool) else mirror:
        if name not in tools:
            yield f"next.mirror: it has no tool named {name!r}."
    tables: dict[Key, ToolPatterns | None] = {("tools",): server.tools}
    tables |= {("per_caller", name, "tools"): own for name, own in server.caller_tools.items()}
    for table, patterns in tables.items():
        for key, listed in (("allow", patterns.allow or ()), ("deny", patterns.deny)) if patterns else ():
            for pattern in listed:
                if not any(fnmatchcase(tool, pattern) for tool in tools):
                    yield f"{spelt((*table, key))}: the pattern {pattern!r} matches none of its tools."


def group_warnings(
    server: ServerSettings, found: ProbeResult, settings: Settings, others: Mapping[str, ProbeResult]
) -> Iterator[str]:
    """`others` has what was found of every server, by its name."""
    groups = [group for group in settings.groups.values() if server.name in group.servers]
    if not groups:
        return
    if "." in server.name:
        yield "In a group, its tools' names get a dot from its own name, which some model APIs refuse."
    for tool in _listed(found, "tools/list", "name"):
        name = server.name + MEMBER_SEPARATOR + tool
        if len(name) > _LONGEST_NAME and server.filters.admits("", tool):
            yield (
                f"In a group, the tool {name[:200]!r} has {len(name)} characters, and model APIs refuse "
                f"over {_LONGEST_NAME}. Shorten the server's name, or deny the tool."
            )
    if found.failure and "tools/list" in found.lists:
        yield f"A group would leave its resources out. {found.failure}"
    uris = set(_listed(found, "resources/list", "uri"))
    for other in dict.fromkeys(name for group in groups for name in group.servers if name != server.name):
        if common := sorted(uris.intersection(_listed(others[other], "resources/list", "uri"))):
            more = f" and {len(common) - 1} more of its resources" if common[1:] else ""
            yield (
                f"{other} lists {common[0][:200]!r}{more} too. Their group gives such a resource only if "
                "both have the same contents for it."
            )
