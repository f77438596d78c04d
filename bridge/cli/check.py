"""Check a configuration, and try each server in it.

Starts or connects to each server, and reports which era it speaks and what it offers. No tool is called.

examples:
  mcp-bridge check --config bridge.toml
  mcp-bridge check -- npx -y @modelcontextprotocol/server-memory

The exit status is 0 if all is well, 1 if a server failed, and 2 if the configuration is wrong.
"""

import argparse
import json
import shlex
from collections.abc import Iterable, Iterator

from msgspec import Struct, structs

from bridge.cli import options, terminal
from bridge.cli.check_names import filter_warnings, group_warnings
from bridge.cli.probe import ProbeResult, probe_all, probe_both_eras
from bridge.cli.sign_in.own import with_own_sign_in
from bridge.config.validate import caller_lists
from bridge.core.errors import ConfigError
from bridge.core.net import seems_local
from bridge.core.settings import Auth, ServerSettings, Settings
from bridge.core.state_dir import load_secrets
from bridge.daemon.policy import check_exposure, tls_context
from bridge.protocol import handles
from bridge.protocol.headers import annotated
from bridge.protocol.raw_json import Fields, read
from bridge.protocol.strictness import tool_faults
from bridge.routing.process_context import ProcessContext
from bridge.routing.registry import why_unusable
from bridge.upstream.child_environment import advice_on_variables


class _Row(Struct):
    """One server's result. Its fields are the keys that `--json` prints."""

    name: str
    ok: bool
    era: str | None
    revision: str | None
    transport: str | None
    tools: int | None
    start_seconds: float | None
    problem: str | None
    stderr: str
    both: bool  # it speaks both eras
    warnings: list[str]
    wants_sign_in: bool


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mcp-bridge check (--config FILE | -- COMMAND [ARG...] | --url URL) [--offline] [--json]"
    options.add_config_option(parser)
    parser.add_argument(
        "--offline", action="store_true", help="only check the configuration, and try no server"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    options.add_server_options(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = options.settings_from(arguments)
    try:
        _check_as_at_start(settings)
    except ConfigError as error:
        raise error.in_file(arguments.config) from None
    for note in [*settings.notes, *_unknown_callers(settings)]:
        terminal.progress(terminal.plain(note))
    servers = dict(_sides(settings))
    if arguments.offline:
        results = {name: ProbeResult(failure=why_unusable(server)) for name, server in servers.items()}
    else:
        methods = ["tools/list", "resources/list"] if settings.groups else ["tools/list"]
        results = probe_all(servers, methods, _probe if arguments.config else _probe_as_user)
    rows = []
    for name, found in results.items():
        own = next(each for each in settings.servers if each.name == servers[name].name)  # not its `next`
        on_names = [*filter_warnings(own, found), *group_warnings(own, found, settings, results)]
        rows.append(row := _row(name, servers[name], found, settings.auth))
        row.warnings += on_names
    rows += [_dropped_row(name, why) for name, why in settings.dropped.items()]
    ok = all(row.ok for row in rows)
    if arguments.json:
        print(json.dumps({"ok": ok, "servers": [structs.asdict(row) for row in rows]}, indent=2))
    else:
        valid = "The configuration is valid." + ("" if ok else " But not every server can start here:")
        print(valid if arguments.offline else _table(rows))
        for row in filter(lambda row: row.problem, rows):
            print(terminal.failure(row.name, row.problem or "", row.stderr))
        for row in rows:
            for warning in row.warnings:
                print(terminal.plain(f"{row.name}: {warning}"))
    return 0 if ok else 1


def _sides(settings: Settings) -> Iterator[tuple[str, ServerSettings]]:
    """Each server and each `next`, under the name of its row."""
    names = {server.name for server in settings.servers}
    for server in settings.servers:
        yield server.name, server
        if server.next:
            usual = f"{server.name}.next"
            yield f"{server.name} (next)" if usual in names else usual, server.next.server


def _dropped_row(name: str, why: str) -> _Row:
    """The row of an entry in a client's file that the bridge cannot serve."""
    return _row(name, ServerSettings(), ProbeResult(failure=f"It is left out. {why}"), Auth())


async def _probe(server: ServerSettings, process: ProcessContext, methods: Iterable[str]) -> ProbeResult:
    """A server that fails without a caller's own key is tried again, as the first caller that has one."""
    found = await probe_both_eras(server, process, methods)
    name = next((name for name, own in server.per_caller.items() if own.env or own.headers), None)
    if found.failure and not found.wants_sign_in and name:
        as_caller = structs.replace(
            server, env=server.env_for(name), headers=server.headers_for(name), per_caller={}
        )
        found = await probe_both_eras(as_caller, process, methods)
        found.needs_own_key = not found.failure
    return found


async def _probe_as_user(
    server: ServerSettings, process: ProcessContext, methods: Iterable[str]
) -> ProbeResult:
    """As `stdio` would reach the server, but without a browser."""
    return await probe_both_eras(with_own_sign_in(server), process, methods)


def _check_as_at_start(settings: Settings) -> None:
    """Make every check of a start that needs no port to be bound and no file to be written."""
    check_exposure(settings, all(map(seems_local, settings.listen)), seems_local(settings.admin_listen))
    tls_context(settings)
    load_secrets(settings.secret_file, None)


def _unknown_callers(settings: Settings) -> list[str]:
    """Warnings for the callers that are named in a list, but have no token.

    That is often a slip. It is no error, since withdrawing a token must not need other changes.
    """
    auth = settings.auth
    return [
        f"{'.'.join(key)}: {name} has no token under [auth]."
        for key, names in caller_lists(settings).items()
        for name in names
        if not (auth.jwt or auth.header or name in auth.tokens)
    ]


def _settings_conflict(server: ServerSettings, tools: list[Fields], legacy: bool) -> str | None:
    """Why the handles or `header_params` of the settings do not fit the server's tools, if they do not."""
    named = {read(tool, "name", str): tool for tool in tools}
    for name, tool in named.items() if server.sessions == "handles" else ():
        if key := handles.clash(tool, server.handle_names.as_tuple()):
            return f"Its tool {name!r} uses a name that handles need. Set handle_names.{key} to another."
    for name, headers in server.header_params.items() if legacy else ():
        if name not in named:
            return f"header_params.{name}: the server has no such tool."
        try:
            annotated(named[name], headers)
        except ValueError as why:
            return f"header_params.{name}: {why}."
    return None


def _why_shared(server: ServerSettings, auth: Auth) -> str | None:
    """What puts the calls of different people on one upstream session, if anything does."""
    if server.sessions == "single":
        return 'sessions = "single"'
    if not server.isolate_callers:
        return "isolate_callers = false"
    names_all = server.forward_auth or (auth.identifies and not auth.anonymous)
    return None if names_all else "anonymous clients count as one caller"


def _warnings(server: ServerSettings, found: ProbeResult, auth: Auth) -> Iterator[str]:
    if server.lease == "turn" and server.era != "modern" and (why := _why_shared(server, auth)):
        yield (
            f'It has lease = "turn" on sessions that people share ({why}). A question may reach another '
            "person if a tool stops waiting for an answer by a timeout of its own and asks again, or asks "
            "long after it was cancelled."
        )
    if found.is_signed_in and not found.failure and not server.sign_in:
        yield "It was shown your own sign-in, as stdio would show it. Under serve it needs sign_in."
    if found.needs_own_key and not (server.allow and all(map(server.has_own_credentials, server.allow))):
        yield "It works only for the callers in per_caller. Keep the others out with allow."
    if found.stderr and (advice := advice_on_variables(server, found.stderr)):
        yield advice
    if found.both and server.era == "auto" and server.sessions != "single":
        yield 'It speaks both eras. Set era = "client" (--era client), so that each client gets its own.'
    if found.description:
        for tool, fault in tool_faults(found.lists.get("tools/list", []), found.description.era).items():
            yield f"Strict clients would refuse its whole list for the tool {tool[:128]!r}: {fault}."


def _row(name: str, server: ServerSettings, found: ProbeResult, auth: Auth) -> _Row:
    revision = found.description.revision if found.description else None
    era = revision.era if revision else None
    tools = len(found.lists["tools/list"]) if "tools/list" in found.lists else None
    if tools is not None:
        found.failure = _settings_conflict(server, found.lists["tools/list"], era == "legacy")
    problem = "It answers, and wants a client's own token." if found.wants_token else found.failure
    if found.wants_sign_in:
        problem = f"{problem} {_how_to_sign_in(name, server)}"
        found.failure = None if server.sign_in else problem
    return _Row(
        name,
        not found.failure,
        era,
        revision.name if revision else None,
        found.transport,
        tools,
        found.start_seconds,
        problem,
        found.stderr,
        found.both,
        list(_warnings(server, found, auth)),
        found.wants_sign_in,
    )


def _how_to_sign_in(name: str, server: ServerSettings) -> str:
    if server.sign_in == "caller":
        return "Each caller runs mcp-bridge login --bridge URL, with its URL at the running bridge."
    if server.sign_in == "shared":
        return f"While the bridge runs, run: mcp-bridge login --server {name}"
    own = shlex.join(["mcp-bridge", "login", "--url", server.url or ""])
    return f'For serve, set sign_in = "caller" or "shared". For stdio, run: {server.redact(own)}'


def _table(rows: list[_Row]) -> str:
    def cells(row: _Row) -> list[object]:
        start = None if row.start_seconds is None else f"{row.start_seconds:.2f} s"
        result, era = "ok" if row.ok else "FAILED", "both" if row.both else row.era
        return [row.name, result, era, row.revision, row.transport, row.tools, start]

    heading = ["SERVER", "RESULT", "ERA", "REVISION", "TRANSPORT", "TOOLS", "START"]
    return terminal.table(heading, map(cells, rows))
