"""Imports all that a daemon may come to need, before it serves.

`pip install --upgrade` replaces the files under a running daemon, which would then mix two versions if it
imported anything. So a module that needs a file of the package also reads it on import. The standard library
does not change, and may be imported at any time.

Authlib is the exception. Few bridges need it, so it is imported, whole, with the first settings that do.
"""

import gc
import importlib
import pkgutil

import bridge
from bridge.core.errors import ConfigError
from bridge.core.settings import Settings

# What is imported inside a function, by the bridge or by a library. tests/system/upgrade/test_late_imports.py
# names any that is missing.
_LIBRARIES = (
    "cryptography.hazmat.backends.openssl.backend",  # to check a JWT
    "dotenv.parser",
    "httpcore2",  # httpx2, for its first connection
    "idna.uts46data",  # for a host name that is not ASCII
    "jinja2.debug",  # to report an error in a template
    "json5",
)


def with_libraries(settings: Settings) -> Settings:
    """Import the library that only some settings need, before they apply. Raises `ConfigError`."""
    if any(side.sign_in or side.oauth for server in settings.servers for side in server.sides):
        from bridge.oauth.messages import load_library

        try:
            load_library()
        except ImportError as cause:
            raise ConfigError(
                f"cannot load {cause.name}. If the installation has changed, upgrade first."
            ) from None
    return settings


def preload(settings: Settings) -> None:
    """Import every module of the bridge, and what its libraries would import later."""
    # These two need an extra, and no reload can turn them on.
    is_wanted = {
        "bridge.telemetry.tracing": bool(settings.tracing),
        "bridge.fleet.directory": bool(settings.fleet and settings.fleet.directory),
    }
    gc.disable()  # as in __main__.py: importing makes no garbage
    try:
        own = [module.name for module in pkgutil.walk_packages(bridge.__path__, "bridge.")]
        for name in *own, *_LIBRARIES:
            if is_wanted.get(name, True):
                importlib.import_module(name)
    finally:
        gc.enable()
