"""The `mcp-bridge` command, and `python -m bridge`."""

import gc
import sys


def run() -> int:
    gc.disable()  # importing makes no garbage, and looking for it takes a tenth of the start-up
    from bridge.cli.main import import_commands, main

    import_commands(sys.argv[1:])
    gc.freeze()
    gc.enable()
    return main()


if __name__ == "__main__":
    sys.exit(run())
