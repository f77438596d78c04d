"""A server that does what each call's `script` argument says, and journals what it receives.

Run as a directory it speaks stdio; `puppet_http` serves the same sessions over HTTP.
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
PATIENCE = 60  # no step waits longer


def is_modern(home):
    return (Path(home) / "modern").exists()
