"""Changes to the whole process. Only the command makes them, never the packages beneath it."""

import gc
import resource
from contextlib import suppress

from bridge.core.settings import Settings
from bridge.daemon import systemd
from bridge.http.listeners import Listeners

_DESCRIPTORS = 65536


def bind_listeners(settings: Settings) -> Listeners:
    """Take the sockets that systemd passed on, or else bind those of the settings. Raises `ConfigError`."""
    _raise_descriptor_limit()
    return Listeners.bind(settings, *systemd.inherited_sockets())


def _raise_descriptor_limit() -> None:
    """Each stream and session needs descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def collect_less_often() -> None:
    """Tune the garbage collector.

    By default every few calls set off a collection, and now and then one that scans all that was imported.
    """
    gc.freeze()
    gc.set_threshold(10_000, 10, 10)
