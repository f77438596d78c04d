"""The `mcp-bridge` command.

Each subcommand is a module with `describe(parser)` and `run(arguments)`, and its docstring is its `--help`:
serve.py, stdio.py, check.py, import_/, diff/, status.py, report.py, demo/, and those in client/, control/ and
sign_in/. The other files serve them.

main.py            chooses the subcommand
options.py         settings as flags
process.py         changes to the whole process
preload.py         imports all that a daemon may need, before it serves
probe.py           starts servers to see what they offer, for `check` and `diff`
admin_client.py    reads running bridges, for `status` and `report`
control_client.py  gives commands to a running bridge, for those in control/
signals.py         the signals that stop a command
output.py          notices a failed write to stdout
terminal.py        tables, and text that is safe to print
"""
