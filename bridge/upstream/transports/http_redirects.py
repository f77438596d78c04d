"""Where a server may send the bridge, with a redirect or an HTTP+SSE endpoint.

The official clients follow a redirect to any origin. The bridge does not: it would hand a call's arguments
and the server's `headers` to a host that the operator never named, from inside the operator's network.
"""

import httpx2

_KEEPS_METHOD = (307, 308)
SEE_OTHER = 303  # the request has run, and its outcome is at another URL (RFC 9110, 15.4.4)


def resolved(base: httpx2.URL, reference: str) -> httpx2.URL | None:
    """The URL that `reference` names, or None if it is not one."""
    try:
        return base.join(reference)
    except (httpx2.InvalidURL, ValueError):
        return None


def stays_in_origin(start: httpx2.URL, end: httpx2.URL) -> bool:
    """Whether `end` may be given the credentials for `start`: it has its origin, or only moves to HTTPS."""
    upgrades = (start.scheme, end.scheme, start.port) == ("http", "https", None)
    return (start.raw_host, start.port) == (end.raw_host, end.port) and (
        start.scheme == end.scheme or upgrades
    )


def target_of(response: httpx2.Response) -> httpx2.URL | None:
    """Where a response redirects to, if it is a redirect."""
    if not response.has_redirect_location:
        return None
    return resolved(response.request.url, response.headers["location"])


def next_step(response: httpx2.Response) -> tuple[str, httpx2.URL] | None:
    """The method and URL with which to follow a redirect, or None if it is not to be followed."""
    request, target = response.request, target_of(response)
    if target is None or not stays_in_origin(request.url, target):
        return None
    if response.status_code == SEE_OTHER:
        return "GET", target
    if request.method == "POST" and response.status_code not in _KEEPS_METHOD:
        return None  # after a 301 or 302 the official clients send a GET, which loses the message
    return request.method, target


def is_respelling(one: httpx2.URL, other: httpx2.URL) -> bool:
    """Whether a redirect changes only the scheme or a last slash. Any other may be for one request alone."""
    return (one.path.rstrip("/"), one.query) == (other.path.rstrip("/"), other.query)
