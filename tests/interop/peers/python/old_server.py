"""A stdio server for the earliest Python SDKs: `old_server.py JOURNAL`.

Each start and each call appends a line to the file JOURNAL, and so does a death by `server/discover`.
"""

import sys
import traceback
from pathlib import Path

from mcp.server.fastmcp import FastMCP

server = FastMCP("python-old", log_level="WARNING")


@server.tool()
def shout(text: str) -> str:
    print("call", file=journal)
    return text.upper()


with Path(sys.argv[1]).open("a", buffering=1) as journal:
    print("start", file=journal)
    try:
        server.run()
    except Exception:
        # The traceback is kept out of the bridge's log, where tests take one for the bridge's own.
        if "server/discover" not in traceback.format_exc():
            raise
        print("died", file=journal)
        sys.exit(1)
