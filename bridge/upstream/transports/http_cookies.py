"""The cookies of one upstream session, by which a load balancer may keep it on one backend."""

import warnings

import httpx2

from bridge.core import limits


class SessionCookies:
    """Returns the cookies that a server has set, by the usual rules for paths, domains and expiry."""

    def __init__(self, keeps_new: bool = True) -> None:
        # Where several callers share a session, this is turned off once the session is open, so that what one
        # caller's call sets never goes with another's. The server can then only prolong a cookie.
        self.keeps_new = keeps_new
        self._cookies: httpx2.Cookies | None = None  # most servers set none, and their calls pay nothing

    @property
    def is_empty(self) -> bool:
        return not self._cookies

    def clear(self) -> None:
        self._cookies = None

    def take_from(self, response: httpx2.Response) -> None:
        lines = [value for name, value in response.headers.raw if name.lower() == b"set-cookie"]
        if lines and not self.keeps_new:
            held = {pair.encode() for pair in _pairs(response.request.headers.get("cookie", ""))}
            lines = [line for line in lines if line.partition(b";")[0].strip() in held]
        if not lines:
            return
        if self._cookies is None:
            self._cookies = httpx2.Cookies()
        # At an expiry that it cannot read, http.cookiejar warns with a traceback and drops every cookie that
        # it was given. So it is given one at a time.
        with warnings.catch_warnings(action="ignore"):
            for line in lines:
                alone = httpx2.Response(200, headers=[(b"set-cookie", line)], request=response.request)
                self._cookies.extract_cookies(alone)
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
