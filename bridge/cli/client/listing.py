"""A server's tools, as text for a person to read."""

import inspect
import shutil
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from bridge.admin.humanize import plural
from bridge.cli import terminal
from bridge.cli.client import visit
from bridge.cli.client.shapes import Shape, in_words, shapes_of, spelling
from bridge.cli.diff.schemas import mapping
from bridge.protocol.raw_json import encode, read, value_of

_MAX_ARGUMENTS = 200  # that are shown for one tool, with those inside objects
_MAX_LEVELS = 3
_DEFAULT_LENGTH = 60


async def show_tools(wants_json: bool, server: visit.Visit) -> int:
    listed = await server.tools()
    tools = [tool for tool in listed if server.admits(read(tool, "name", str) or "")]
    if withheld := len(listed) - len(tools):
        server.remark(f"The file's filter withholds {plural(withheld, 'tool')}.")
    if wants_json:
        print(terminal.as_json({"tools": tools}), flush=True)
        return 0
    print(terminal.plain(f"{server.name} speaks {server.revision}, and has {plural(len(tools), 'tool')}."))
    for tool in tools:
        print("", *_described(mapping(value_of(encode(tool)))), sep="\n", flush=True)
    return 0


def _described(tool: dict[str, Any]) -> Iterator[str]:
    hints = mapping(tool.get("annotations"))
    mark = " (destructive)" if hints.get("destructiveHint") is True else ""
    yield terminal.plain(tool.get("name")) + (" (read-only)" if hints.get("readOnlyHint") is True else mark)
    yield from _indented(tool.get("description") or tool.get("title"), 2)
    schema = tool.get("inputSchema")
    for count, lines in enumerate(_arguments(shapes_of(schema, schema), "", 1)):
        if count == _MAX_ARGUMENTS:
            yield "  (--json shows the other arguments)"
            break
        yield from lines


def _arguments(shapes: list[Shape], prefix: str, level: int) -> Iterator[list[str]]:
    """The lines of each argument. Those inside an object or an array follow it."""
    objects = [shape for shape in shapes if shape.properties]
    for name, shape in {name: each for each in objects for name in each.properties}.items():
        own, allowed = mapping(shape.properties[name]), shape.member(name) or []
        facts = [in_words(allowed)]
        if all(name in each.required for each in objects):
            facts.append("required")
        if own.get("default") is not None:
            default = spelling(own["default"])
            facts.append(f"default {default[:_DEFAULT_LENGTH]}{'...' if default[_DEFAULT_LENGTH:] else ''}")
        heading = terminal.plain(f"  - {prefix}{name}: {', '.join(facts)}")
        yield [heading, *_indented(own.get("description"), 6)]
        if level < _MAX_LEVELS:
            yield from _arguments(allowed, f"{prefix}{name}.", level + 1)
            items = next((each.item() for each in allowed if each.kind == "array"), [])
            yield from _arguments(items, f"{prefix}{name}[].", level + 1)


def _indented(text: object, by: int) -> Iterator[str]:
    """A description. Its lines are wrapped only for a terminal, so that `grep` finds them whole."""
    width = max(shutil.get_terminal_size().columns - by, 20) if sys.stdout.isatty() else None
    for line in terminal.prose(inspect.cleandoc(text)).splitlines() if isinstance(text, str) else ():
        for part in (width and textwrap.wrap(line, width, break_long_words=False)) or [line]:
            yield (" " * by + part).rstrip()
