"""The commands that go through a running bridge's control socket.

reload.py, upgrade.py, restart.py and tap.py are the subcommands. tap_lines.py makes what `tap` prints.
"""
