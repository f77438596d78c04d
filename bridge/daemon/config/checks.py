"""Checks for the kinds of value that several keys have."""

import ipaddress
import re
import ssl
from collections.abc import Collection, Iterable, Mapping
from urllib.parse import SplitResult, urlsplit

from bridge.core.addresses import is_loopback
from bridge.daemon.config.mistake import Mistake
from bridge.protocol.headers import is_header_name


def url(key: str, value: str, other_forms: str = "") -> SplitResult:
    try:
        parts = urlsplit(value)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            parts.hostname.encode("idna")
            if re.fullmatch(r"[0-9.]+", parts.hostname):
                ipaddress.ip_address(parts.hostname)
            if value.isprintable() and " " not in parts.netloc and value == value.strip():
                return parts
    except ValueError:
        pass
    raise Mistake(key, f"this must look like http://HOST:PORT/PATH or https://HOST/PATH{other_forms}.")


def safe_url(key: str, value: str) -> None:
    parts = url(key, value)
    if parts.scheme != "https" and not is_loopback(parts.hostname or ""):
        raise Mistake(key, "use https, since anyone on the way could read or change this traffic.")


def origin(key: str, value: str) -> None:
    parts = url(key, value)
    if parts.path.strip("/") or parts.query or parts.fragment or parts.username or not value.isascii():
        raise Mistake(key, "give only the scheme, host and port, in ASCII, like https://app.example.com.")


def headers(key: str, values: Mapping[str, str], reserved: Collection[str] = ()) -> None:
    for name, value in values.items():
        if not is_header_name(name) or name.lower() in reserved:
            raise Mistake(key, "a name is not a valid header name, or is one that the bridge sets.")
        if not re.fullmatch(r"[\x20-\x7e]*", value) or value != value.strip():
            raise Mistake(key, f"the value of {name} must be one line of ASCII, with no space at its ends.")


def scopes(key: str, values: Iterable[str]) -> None:
    if not all(re.fullmatch(r"[\x21\x23-\x5b\x5d-\x7e]+", scope) for scope in values):
        raise Mistake(key, "give each scope as an item of its own, in ASCII, with no spaces or quotes.")


def ca_file(key: str, path: str | None) -> None:
    if path:
        try:
            ssl.create_default_context(cafile=path)
        except OSError as cause:
            raise Mistake(key, f"cannot load {path}: {cause.strerror}. Give a PEM file.") from None
