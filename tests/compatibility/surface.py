"""Lists what a bridge offers to programs, by running it. Each item is one line of text.

A later release keeps its promise if it yields every item that an earlier one did.
"""

import json
import re
import signal

import trustme
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.workspace import call
from tests.support.real.daemon import wait_for
from tests.support.real.issuer import Issuer

_WELL_KNOWN = "/.well-known/oauth-protected-resource"
# These objects are keyed by digests and times.
_KEYED_BY_DATA = ("usage.sides", "usage.minutes", "usage.hours")
_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def fields(value, path):
    """Yield the path and type of everything in a JSON value, like `/status.servers[].name: string`."""
    yield f"{path}: {_JSON_TYPES.get(type(value), 'null')}"
    if isinstance(value, dict):
        for key, member in value.items():
            yield from fields(member, f"{path}.{'*' if path.endswith(_KEYED_BY_DATA) else key}")
    elif isinstance(value, list):
        for member in value:
            yield from fields(member, f"{path}[]")


def metrics(bridge):
    for family in text_string_to_metric_families(bridge.get(bridge.admin + "/metrics").text):
        # The client library's process metrics depend on the operating system.
        for sample in [] if "_process_" in family.name else family.samples:
            yield f"metric {sample.name}: {family.type}"
            for label, value in sample.labels.items():
                yield f"metric {sample.name}: label {label}" + ("" if label == "server" else f"={value}")


def forward_metrics(replica):
    """Only a replica that has forwarded a request has these."""
    return [item for item in metrics(replica) if "forwards" in item]


async def commands(workspace):
    """Subcommands, their flags and the flags' choices."""
    items = []
    for command in re.findall(r"^    ([a-z-]+)  ", workspace.run("--help").stdout, re.MULTILINE):
        items.append(command)
        text = workspace.run(command, "--help").stdout
        for flag, value in re.findall(r"^  (?:-\w, )?(--[a-z-]+)(?: (\S+))?", text, re.MULTILINE):
            choices = value.strip("{}").split(",") if value.startswith("{") else []
            items += [f"{command} {flag}{' VALUE' if value else ''}"]
            items += [f"{command} {flag} {choice}" for choice in choices]
    return items


async def python_names(workspace):
    """The three Python names, and the error reasons, not all of which a test can provoke."""

    def output(*args):
        done = workspace.run(*args, command=[workspace.python])
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    version = output("-c", "import bridge; print(bridge.__version__)")
    printed = {
        "python -m bridge": output("-m", "bridge", "--version"),
        "bridge.__main__:run": output("-c", "from bridge.__main__ import run; exit(run())", "--version"),
    }
    reasons = output("-c", "from bridge.core.errors import Reason; print(*Reason.__args__)")
    return [
        *(
            f"{name} --version: {text.replace(version, 'bridge.__version__')}"
            for name, text in printed.items()
        ),
        *(f"error reason {reason}" for reason in reasons.split()),
    ]


def _outcome(workspace, line, shown=None):
    """The exit status of a command, and the fields of the JSON that it prints."""
    done = workspace.run(*line.split())
    yield f"{shown or line}: exit status {done.returncode}"
    if "--json" in line:
        yield from fields(json.loads(done.stdout), f"{line.split()[0]} --json")


async def one_shot_commands(workspace):
    """Exit statuses and JSON output of the commands that need no running bridge."""
    lines = [
        "check --json -- recorded-server legacy",
        "check --json -- no-such-command",
        "check --no-such-flag",
        "diff --json --config bridge.toml different",
        "diff --config bridge.toml rollout",
        "diff --config bridge.toml no-such-server",
        "import client.json",
        "stdio -- recorded-server legacy",
        "status --admin unix:nothing.sock",
    ]
    return [item for line in lines for item in _outcome(workspace, line)]


async def config_files(workspace):
    """Whether each file loads. Together they use every key, and an unknown key is an error."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(workspace.path / "ca.pem")
    certificate = authority.issue_cert("localhost")
    certificate.cert_chain_pems[0].write_to_path(workspace.path / "cert.pem")
    certificate.private_key_pem.write_to_path(workspace.path / "key.pem")
    (workspace.path / "test-secret").write_text("s" * 32)
    (workspace.path / "server.env").write_text("GREETING=hello")
    (workspace.path / "unknown-key.toml").write_text('[servers.a]\ncommand = "sh"\nno_such_key = 1')
    files = ["every-key.toml", "forward-auth.toml", "client.json", "unknown-key.toml"]
    results = {name: workspace.run("check", "--offline", "--config", name) for name in files}
    print(*(done.stderr for done in results.values()))  # pytest shows this if a file no longer loads
    return [f"{name}: exit status {done.returncode}" for name, done in results.items()]


def _route(bridge, listener, path, when=""):
    response = bridge.get({"main": bridge.root, "admin": bridge.admin}[listener] + path)
    kind = response.headers["content-type"].partition(";")[0]
    yield f"{listener} GET {path}{when}: {response.status_code} {kind}"
    if kind == "application/json":
        yield from fields(body := response.json(), path + when)
        if "status" in body:
            yield f"{path}{when}.status = {body['status']}"


async def running_bridge(workspace):
    """Routes, JSON fields, log lines and metrics of a bridge in which every optional field has a value."""
    bridge = workspace.serve("bridge.toml")
    assert (await call(bridge.modern("legacy"), "ask")).questions
    assert (await call(await bridge.legacy("rollout").initialize(), "echo")).result
    assert (await call(bridge.modern("legacy", caller="nobody"), "echo")).status == 401
    items = []
    for reply in [
        await call(bridge.modern("missing"), "echo"),
        await call(bridge.modern("legacy"), "ask", requestState="altered", inputResponses={}),
    ]:
        reason, outcome = reply.why
        items += [f"error {reason}: HTTP {reply.status}, code {reply.error['code']}, outcome {outcome}"]
        items += fields(reply.error["data"], "error.data")
    async with bridge.sse("legacy") as endpoint:
        items.append(f"main GET /servers/legacy/sse: names {endpoint.partition('=')[0]}")

    (workspace.path / "bridge.toml").write_text("This is not TOML.")
    bridge.process.send_signal(signal.SIGHUP)
    wait_for(lambda: bridge.get(bridge.admin + "/status").json()["refused_reload"], "the refused reload")

    health = [f"/servers/{name}/healthz" for name in ("legacy", "sticky", "missing", "unknown")]
    for path in "/healthz", "/readyz", *health:
        items += _route(bridge, "main", path)
    for path in "/", "/status", "/report", "/metrics":
        items += _route(bridge, "admin", path)
    for command in "status", "report":
        items += _outcome(workspace, f"{command} --json --admin {bridge.admin}", shown=command)
    items += metrics(bridge)
    items += [item for line in bridge.events("call") for item in fields(line, "log line call")]

    bridge.process.terminate()  # The parked call keeps the bridge draining.
    wait_for(lambda: bridge.events("draining"), "the drain")
    for path in "/readyz", health[0]:
        items += _route(bridge, "main", path, " while draining")
    return [*items, f"serve: exit status {bridge.stop()}"]


async def routes_of_one_server(workspace):
    """The short routes that the only server has, and OAuth metadata."""
    issuer = workspace.enter_context(Issuer())
    workspace.callback(issuer.shutdown)
    workspace.env["ISSUER"] = issuer.url
    bridge = workspace.serve("one-server.toml")
    items = []
    for path in "/mcp", "/mcp/", "/servers/only/mcp", "/servers/only/mcp/":
        modern, legacy = bridge.modern("only"), bridge.legacy("only")
        modern.url = legacy.url = bridge.root + path
        items.append(f"main POST {path}: {(await call(modern, 'echo')).status}")
        async with (await legacy.initialize()).open({}, content=b"", method="GET") as stream:
            items.append(f"main GET {path}: {stream.status_code}")
        items.append(f"main DELETE {path}: {(await legacy.delete()).status}")
    for path in "/sse", "/servers/only/sse":
        (client := bridge.legacy("only")).url = bridge.root + path
        async with client.open({}, content=b"", method="GET") as stream:
            items.append(f"main GET {path}: {stream.status_code}")
    for path in "", "/mcp", "/servers/only/mcp":
        items += _route(bridge, "main", _WELL_KNOWN + path)
    return items


PARTS = {
    part.__name__: part
    for part in (
        commands,
        python_names,
        one_shot_commands,
        config_files,
        running_bridge,
        routes_of_one_server,
    )
}
