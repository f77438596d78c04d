"""The cookies of one upstream session, by which a load balancer may keep it on one backend."""

import httpx2

from bridge.core import limits


class SessionCookies:
    """Returns the cookies that a server has set, by the usual rules for paths, domains and expiry."""

    def __init__(self) -> None:
        self._cookies: httpx2.Cookies | None = None  # most servers set none, and their calls pay nothing

    def take_from(self, response: httpx2.Response) -> None:
        if "set-cookie" not in response.headers:
            return
        if self._cookies is None:
            self._cookies = httpx2.Cookies()
        self._cookies.extract_cookies(response)
        room = limits.SESSION_COOKIE_BYTES
        for cookie in list(self._cookies.jar):
            text = f"{cookie.name}={cookie.value or ''}; "
            size = len(text) + len(cookie.domain) + len(cookie.path)
            if size <= room and text.isascii() and text.isprintable():
                room -= size
            else:
                self._cookies.jar.clear(cookie.domain, cookie.path, cookie.name)

    def add_to(self, request: httpx2.Request) -> None:
        """Add the cookies that apply. One that the operator has set in `headers` keeps its value."""
        if self._cookies is None:
            return
        configured = _pairs(request.headers.pop("cookie", ""))
        names = {pair.partition("=")[0] for pair in configured}
        self._cookies.set_cookie_header(request)
        kept = _pairs(request.headers.pop("cookie", ""))
        if pairs := configured + [pair for pair in kept if pair.partition("=")[0] not in names]:
            request.headers["cookie"] = "; ".join(pairs)


def _pairs(header: str) -> list[str]:
    return [pair.strip() for pair in header.split(";") if pair.strip()]
