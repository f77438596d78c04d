"""Imported by the fork server, so that no forked bridge pays for its own imports."""

from bridge.cli.preload import preload
from bridge.core.settings import Settings

preload(Settings())
