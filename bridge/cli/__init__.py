"""The `mcp-bridge` command, one file a subcommand. Each has `describe(parser)` and `run(arguments)`."""
