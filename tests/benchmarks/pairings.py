"""Which proxies carry a call from one era to the other: `python -m tests.benchmarks.pairings [PRODUCT...]`.

Each job runs with the official TypeScript SDK at both ends, then with the Python SDK, each end held to
one era. The table goes to standard output, and what the programs log goes to standard error.
"""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.load import Proxy
from tests.interop.peers import clients
from tests.interop.peers.listening import listening
from tests.support.real import cache
from tests.support.real.daemon import COMMAND
from tests.support.real.programs import free_port


class Job(NamedTuple):
    client: str
    server: str
    over_http: bool  # the client uses HTTP and the server stdio; otherwise the reverse


JOBS = {
    "modern client over HTTP, legacy stdio server": Job("modern", "legacy", True),
    "legacy client over HTTP, modern stdio server": Job("legacy", "modern", True),
    "modern client on stdio, legacy server at a URL": Job("modern", "legacy", False),
    "legacy client on stdio, modern server at a URL": Job("legacy", "modern", False),
}
CALLS = [(clients.tool("echo", text="marco"), "marco"), (clients.tool("form"), "Hello, ada!")]

MCP_PROXY_ON_STDIO = """
const [library, url, upstreamProtocol] = process.argv.slice(1);
import(library).then((proxy) => proxy.startStdioServer({ serverType: "HTTPStream", url, upstreamProtocol }));
"""
FASTMCP = """
import sys
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy
mode, port, first, *rest = sys.argv[1:]
if first.startswith("http://"):
    create_proxy(first, mode=mode).run(show_banner=False)
else:
    proxy = create_proxy(StdioTransport(first, rest, keep_alive=mode == "legacy"), mode=mode)
    proxy.run(transport="http", host="127.0.0.1", port=int(port), show_banner=False)
"""


# Each product gives its command line for a job, or None if it is not made for the job's transports.
# `server` is the server's command line, or a list that holds its URL.


def bridge(job, server, port):
    """Its defaults."""
    if job.over_http:
        return [*COMMAND, "serve", "--listen", f"127.0.0.1:{port}", "--", *server]
    return [*COMMAND, "stdio", "--url", *server]


def mcp_proxy(job, server, port):
    """It is told the server's era. Its command only serves HTTP, so its library does the jobs on stdio.

    Its README says that it carries no questions, and serves no modern client on stdio.
    """
    package = cache.node_modules({"mcp-proxy": "6.11.8"}) / "mcp-proxy/dist"
    if job.over_http:
        flags = ["--host", "127.0.0.1", "--port", port, "--upstreamProtocol", job.server]
        return [cache.node(), package / "bin/mcp-proxy.mjs", *flags, "--", *server]
    return [cache.node(), "-e", MCP_PROXY_ON_STDIO, package / "index.mjs", *server, job.server]


def mcp_remote(job, server, _port):
    """`--protocol auto` turns on its translation, and `--no-oauth` keeps the browser shut.

    Its README offers translation only for a legacy client.
    """
    if job.over_http:
        return None
    script = cache.node_modules({"mcp-remote": "0.18.3"}) / ".bin/mcp-remote"
    return [cache.node(), script, *server, "--protocol", "auto", "--transport", "http-only", "--no-oauth"]


def fastmcp(job, server, port):
    """Without a `mode` it would speak the client's era to the server.

    A modern command gets `keep_alive=False`, which starts it anew for each request. With the default,
    which keeps one process, its question does not reach a legacy client.
    """
    settings = ["FASTMCP_CHECK_FOR_UPDATES=off", "FASTMCP_TELEMETRY_MODE=off"]
    mode = "auto" if job.server == "modern" else "legacy"
    return ["env", *settings, cache.python_with("fastmcp", "4.2.10"), "-c", FASTMCP, mode, port, *server]


PRODUCTS = {"mcp-bridge": bridge, "mcp-proxy": mcp_proxy, "mcp-remote": mcp_remote, "fastmcp": fastmcp}


def server_command(sdk, era):
    peers = Path(clients.__file__).parent
    if sdk == "typescript":
        return [cache.node(), peers / f"typescript/{era}_server.mjs"]
    python = sys.executable if era == "modern" else cache.python_with("mcp", "1.30.0")
    return [python, peers / f"python/{era}_server.py"]


def attempt(product, job, sdk):
    """What became of the plain call, and of the one that elicits."""
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        home, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        server = [*server_command(sdk, job.server), "stdio" if job.over_http else "http"]
        if not job.over_http:
            server = [stack.enter_context(listening(home / "server.log", *server))]
        if not (command := product(job, server, port)):
            return ["is not what it is for"] * len(CALLS)
        target = ["env", "-i", f"HOME={home}", f"PATH={os.environ['PATH']}", *map(str, command)]
        if job.over_http:
            target = Proxy(stack, home, port, *target).root + "/mcp"
            stack.callback(lambda: print((home / f"{port}.log").read_text()))
        return [verdict(sdk, target, job.client, call, expected) for call, expected in CALLS]


def verdict(sdk, target, era, call, expected):
    try:
        [report] = clients.player(sdk)(target, clients.User([call], era=era))
    except subprocess.CalledProcessError:
        return "fails: the client cannot connect"
    except ExceptionGroup as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        said = str(error)
    else:
        [result] = report["results"]
        said = result["error"]["message"] if "error" in result else result["content"][0]["text"]
    return "works" if said == expected else "fails: " + re.sub(r"[\s|]+", " ", said)[:160]


if __name__ == "__main__":
    print("| Job | Product | SDK | A plain call | A call that elicits |\n" + "| --- " * 5 + "|")
    for title, job in JOBS.items():
        for name in sys.argv[1:] or PRODUCTS:
            for sdk in "typescript", "python":
                row = [title, name, sdk, *attempt(PRODUCTS[name], job, sdk)]
                print("|", " | ".join(row), "|", flush=True)
