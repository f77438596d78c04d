"""A server that does what each call's `script` argument says, and journals what it receives.

`script`, `sessions`, `tasks` and `over_http` are its logic, which waits only through a runtime. `threads`,
`stdio` and `sockets` run that logic for real, and `tests.support.memory` runs it on a mock clock.
Run as a directory, the puppet speaks stdio. It imports only the standard library, so that it starts quickly.
"""

from pathlib import Path

CAPABILITIES = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"subscribe": True},
    "completions": {},
    "logging": {},
}
INFO = {"name": "puppet", "version": "1"}
MODERN, META = "2026-07-28", "io.modelcontextprotocol/"


def is_modern(home):
    return (Path(home) / "modern").exists()
