"""The `mcp-bridge` command, and `python -m bridge`."""

import gc
import sys


def run() -> int:
    gc.disable()  # importing makes no garbage, and looking for it takes a tenth of the start-up
    from bridge.cli.main import main

    gc.freeze()
    gc.enable()
    return main()


if __name__ == "__main__":
    sys.exit(run())
