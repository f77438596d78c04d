"""What an HTTP response that holds no reply means, and the error that tells a client of it."""

import re
import time
from email.utils import mktime_tz, parsedate_tz
from urllib.parse import urlsplit

import httpx2

from bridge.core.errors import BridgeError, one_line
from bridge.core.net import is_confidential
from bridge.core.settings import ServerSettings
from bridge.oauth.challenge import Challenge, challenge_in
from bridge.protocol.jsonrpc import HttpResponse
from bridge.protocol.raw_json import as_object, member, read
from bridge.upstream.transports.base import Rejected
from bridge.upstream.transports.http_redirects import SEE_OTHER, target_of

ABOUT_CREDENTIALS = (401, 403)

_RELAYED = (b"www-authenticate", b"content-type", b"cache-control", b"retry-after")
_REASON_KEYS = ("error_description", "message", "detail", "error", "title")  # the most telling first
_PUBLIC_HEADERS = (
    *("host", "user-agent", "accept", "accept-encoding", "cache-control", "content-type", "content-length"),
    *("mcp-method", "mcp-name", "mcp-protocol-version"),
)
_READ = 4096  # bytes of a body. A longer one is a page or a dump, and not a reason
_SHOWN = 300  # characters
_MIN_SECRET = 8  # anything shorter would be found in ordinary words


def relayed(response: httpx2.Response, body: bytes) -> HttpResponse:
    headers = ((name.lower(), value) for name, value in response.headers.raw)
    return HttpResponse(response.status_code, tuple(h for h in headers if h[0] in _RELAYED), body)


def shown(settings: ServerSettings, url: httpx2.URL) -> str:
    """A URL without the parts that may hold credentials."""
    return settings.redact(str(url.copy_with(userinfo=b"", query=None, fragment=None)))


def media_type(response: httpx2.Response) -> str:
    kind: str = response.headers.get("content-type", "")
    return re.split(r"[;,\s]", kind.strip(), maxsplit=1)[0].lower()


def is_page(body: bytes) -> bool:
    """Whether a body is HTML, which comes from a gateway or a firewall and not from an MCP server."""
    return body[:_READ].lstrip().startswith(b"<")


def retry_after(response: httpx2.Response) -> int | None:
    """The seconds that `Retry-After` asks for, as a number or as a date (RFC 9110, 10.2.3)."""
    value = response.headers.get("retry-after", "")[:100]
    if seconds := re.fullmatch(r"([0-9]{1,9})(\.[0-9]*)?", value):
        return int(seconds[1])
    try:
        date = parsedate_tz(value)
        return max(0, round(mktime_tz(date) - time.time())) if date else None
    except (ValueError, OverflowError):
        return None


def challenge_of(response: httpx2.Response) -> Challenge:
    return challenge_in(response.headers)


def refusal(settings: ServerSettings, response: httpx2.Response, body: bytes = b"") -> BridgeError:
    """The error for a response that holds no reply."""
    error = _error_for(settings, response, body)
    error.http_status = response.status_code
    return error


def _error_for(settings: ServerSettings, response: httpx2.Response, body: bytes) -> BridgeError:
    status = response.status_code
    if response.is_success:
        text = f"The server answered HTTP {status} without a reply to the request."
        return Rejected(settings.name, "bad_response", text, may_have_run=True)
    if target := target_of(response):
        text = f"The server redirects to {shown(settings, target)}."
        if status == SEE_OTHER:
            return settings.error("unreachable", text, may_have_run=True)
        # An HTTP+SSE server may have moved: its GET can follow a 301 or 302, where a POST cannot.
        kind = Rejected if status in (301, 302) else BridgeError
        text += " If that is right, make it the server's url."
        return kind(settings.name, "unreachable", text, may_have_run=False)
    if status == 407:
        text = "The proxy wants credentials (HTTP 407). Put them in its URL, as USER:PASSWORD@HOST."
        return settings.error("unreachable", text, may_have_run=False)
    details = details_of(settings, response, body)
    if status in ABOUT_CREDENTIALS:
        text = _about_credentials(settings, status, challenge_of(response)) + details
        challenge = relayed(response, body) if settings.forward_auth else None
        return BridgeError(settings.name, "upstream_auth", text, may_have_run=False, challenge=challenge)
    text = f"The server answered HTTP {status}."
    if status in (404, 405):
        text += " Check the path of its url, which is often /mcp."
    if status < 500 and status not in (SEE_OTHER, 408, 429):
        return Rejected(settings.name, "upstream_error", text + details, may_have_run=False)
    return settings.error("upstream_error", text + details, may_have_run=status not in (408, 429))


def _about_credentials(settings: ServerSettings, status: int, challenge: Challenge) -> str:
    if settings.forward_auth:
        return f"The server refused the client's credentials (HTTP {status})."
    if settings.oauth or settings.headers or settings.per_caller:
        key = "oauth" if settings.oauth else "per_caller" if settings.per_caller else "headers"
        where = "setting or --header" if key == "headers" else "setting"
        return f"The server refused the bridge's credentials (HTTP {status}). Check its {key} {where}."
    text = f"The server wants credentials (HTTP {status}). Set its headers or oauth, or give --header."
    if settings.sign_in or "resource_metadata" not in challenge:
        return text
    url = urlsplit(settings.url or "")
    can_sign_in = is_confidential(url.scheme, url.hostname)
    return text + (" For a user's sign-in, set sign_in." if can_sign_in else " A sign-in would need HTTPS.")


def details_of(settings: ServerSettings, response: httpx2.Response, body: bytes) -> str:
    """Sentences on the delay, the scope and the reason that a response gives."""
    challenge, text = challenge_of(response), ""
    if (seconds := retry_after(response)) is not None:
        text += f" Try again in {seconds} s."
    if scope := challenge.get("scope"):
        text += f' It wants the scope "{quotable(settings, response, scope)}".'
    reasons = challenge.get("error"), challenge.get("error_description"), _reason_in(body)
    if reason := ": ".join(dict.fromkeys(filter(None, reasons))):
        text += f' It said: "{quotable(settings, response, reason)}"'
    return text


def _reason_in(body: bytes) -> str:
    if len(body) > _READ or is_page(body):
        return ""
    text = body.decode("utf-8-sig", "replace").strip()
    if (document := as_object(text.encode())) is None:
        return "" if "\ufffd" in text else text
    places = member(document, "error"), document
    return next(filter(None, (read(place, key, str) for place in places for key in _REASON_KEYS)), "")


def quotable(settings: ServerSettings, response: httpx2.Response, text: str) -> str:
    """A server's words as one short line, without any credentials that it repeats from the request."""
    request = response.request
    sent = [value for name, value in request.headers.items() if name not in _PUBLIC_HEADERS]
    sent += [request.url.query.decode(), *(value for _, value in request.url.params.multi_items())]
    words = {word for value in sent for word in re.split(r"[\s;&=]", value) if len(word) >= _MIN_SECRET}
    text = settings.redact(text)
    for word in sorted(words, key=len, reverse=True):
        text = text.replace(word, "[secret]")
    return one_line(text)[:_SHOWN]
