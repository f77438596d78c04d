"""Runs bridges and puppets inside the test's own process, on a mock clock.

`machine` stands in for the operating system, with `network` for its sockets and `processes` for its child
processes. `daemon` runs the real command on it. Only `wiring` knows anything of the bridge's internals.
"""
