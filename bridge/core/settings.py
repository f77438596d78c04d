"""Settings, with their defaults. docs/reference/configuration.md describes each."""

import hashlib
import json
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta, Struct

from bridge.core.errors import BridgeError, Reason
from bridge.protocol.handles import Names
from bridge.protocol.revisions import MAX_ROUNDS

Seconds = Annotated[float, Meta(gt=0, le=1e9)]
SecondsOrZero = Annotated[float, Meta(ge=0, le=1e9)]
Count = Annotated[int, Meta(ge=1)]

DEFAULT_LISTEN = "127.0.0.1:8750"
MAX_MESSAGE_BYTES = 32 * 2**20
MAX_MEMORY_BYTES = 512 * 2**20
MEMBER_SEPARATOR = "__"  # between a server's name and a tool's or a prompt's, in a group

# All that a child inherits, besides LC_*: the bridge's environment may hold other servers' secrets.
INHERITED_VARIABLES = frozenset(
    {
        *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LANGUAGE"),
        *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
        *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
        *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    }
)


def short_digest(values: object) -> str:
    """A digest of some settings' values. It is the same in every run, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


class Table(Struct, frozen=True):
    """A table of the configuration file."""


class ClientCredentials(Table, frozen=True, kw_only=True):
    """A server's `oauth` table, with which the bridge gets its own access token."""

    token_url: str | None = None  # None: that of the issuer which the server names
    client_id: str
    client_secret: str
    scopes: tuple[str, ...] = ()
    resource: str | None = None
    auth_method: Literal["client_secret_basic", "client_secret_post"] = "client_secret_basic"
    params: dict[str, str] = {}
    issuer: str | None = None


class SignInClient(Table, frozen=True, kw_only=True):
    """A server's `sign_in_client` table: who the bridge is to the issuer, and what it asks for."""

    client_id: str | None = None
    client_secret: str | None = None
    auth_method: Literal["client_secret_basic", "client_secret_post"] | None = None
    metadata_url: str | None = None
    issuer: str | None = None
    redirect_uri: str | None = None
    scopes: tuple[str, ...] | None = None
    params: dict[str, str] = {}


class ToolPatterns(Table, frozen=True, kw_only=True):
    """A `tools` table: shell patterns for the names of the tools that may be used."""

    allow: tuple[str, ...] | None = None  # None: every tool
    deny: tuple[str, ...] = ()

    def admits(self, tool: str) -> bool:
        if any(fnmatchcase(tool, pattern) for pattern in self.deny):
            return False
        return self.allow is None or any(fnmatchcase(tool, pattern) for pattern in self.allow)


class ToolFilters(Struct, frozen=True):
    """All of one server's `tools` tables. A caller's can only narrow the server's."""

    common: ToolPatterns | None = None
    by_caller: dict[str, ToolPatterns] = {}

    @property
    def is_set(self) -> bool:
        return bool(self.common or self.by_caller)

    def of(self, caller_name: str) -> tuple[ToolPatterns, ...]:
        """The tables that a tool must pass, for one caller."""
        if not self.is_set:
            return ()
        return tuple(each for each in (self.common, self.by_caller.get(caller_name)) if each)

    def admits(self, caller_name: str, tool: str) -> bool:
        return all(patterns.admits(tool) for patterns in self.of(caller_name))


class CallerSettings(Table, frozen=True, kw_only=True):
    """An entry of a server's `per_caller` table: what one caller has on top of the server's own."""

    env: dict[str, str] = {}
    headers: dict[str, str] = {}
    tools: ToolPatterns | None = None


_NOTHING_MORE = CallerSettings()


class HandleNames(Table, frozen=True, kw_only=True):
    """A server's `handle_names` table: what the two tools and the argument that handles add are called."""

    open: str = "open_session"
    close: str = "close_session"
    argument: str = "session"

    def as_tuple(self) -> Names:
        return Names(self.open, self.close, self.argument)


class _Named(Struct, frozen=True, kw_only=True):
    """Settings that belong to one server, and so can make the errors that name it."""

    name: str = "default"

    def error(self, reason: Reason, message: str, *, may_have_run: bool) -> BridgeError:
        return BridgeError(self.name, reason, message, may_have_run=may_have_run)

    def too_many_rounds(self) -> BridgeError:
        text = f"The server still wanted input after {MAX_ROUNDS} rounds."
        return self.error("too_many_rounds", text, may_have_run=True)

    def no_such_handle(self) -> BridgeError:
        return self.error("expired", "The handle's session has ended.", may_have_run=False)

    def internal_error(self) -> BridgeError:
        return self.error("internal", "The bridge failed. See its log.", may_have_run=True)


class FrontSettings(_Named, frozen=True, kw_only=True):
    """All that a front may know of a server's settings: what holds for both sides of a rollout.

    A front learns the rest from the generation that answered, in a `ServerDescription` or an `Outcome`.
    """

    allow: tuple[str, ...] | None
    forward_auth: bool
    isolate_callers: bool
    queue_timeout: float  # the longer of the two sides'
    answer_timeout: float
    max_message_bytes: int
    handles: Names | None  # None unless `sessions = "handles"`
    has_command: bool  # on either side
    keyed_callers: frozenset[str]  # those with `env` or `headers` of their own, on either side
    is_group: bool = False  # if so, the rest is what holds for all its members

    def admits(self, caller_name: str) -> bool:
        return self.allow is None or caller_name in self.allow

    def isolates(self, caller_name: str) -> bool:
        """Whether a caller's upstream sessions are kept from all others."""
        return self.isolate_callers or caller_name in self.keyed_callers

    def purpose(self, kind: str, caller_name: str) -> str:
        """The purpose that binds a token to this server and one caller.

        It is unambiguous, because a server's name has no spaces.
        """
        return f"{kind} {self.name} {caller_name}"

    def too_many_large_requests(self) -> BridgeError:
        text = "Too many large requests are in flight for max_memory_bytes. Try again shortly."
        return self.error("busy", text, may_have_run=False)

    def request_too_large(self) -> BridgeError:
        text = f"The message is over max_message_bytes ({self.max_message_bytes})."
        return self.error("too_large", text, may_have_run=False)


class ServerSettings(_Named, Table, frozen=True, kw_only=True):
    """A `[servers.NAME]` table, or its `next`: what one generation runs with.

    Stored usage and issued tokens hold a digest of these fields, so their names and order are a format. A
    field that is added must be left out of the digest while it has its default.
    """

    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    env_file: str | None = None  # `env` already holds what it sets
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    ca_file: str | None = None
    oauth: ClientCredentials | None = None
    forward_auth: bool = False
    era: Literal["auto", "client", "legacy", "modern"] = "auto"
    revision: str | None = None
    transport: Literal["auto", "http", "sse"] = "auto"
    sessions: Literal["pooled", "sticky", "handles", "single"] = "pooled"
    lease: Literal["call", "turn"] = "call"
    handle_names: HandleNames = HandleNames()
    interactive: bool | Literal["auto"] = "auto"
    isolate_callers: bool = True
    roots: Literal["none", "client", "upfront"] | tuple[str, ...] = "none"
    max_sessions: Count = 32
    max_concurrent_calls: Count | None = None
    start_timeout: Seconds = 60
    queue_timeout: Seconds = 30
    call_timeout: Seconds = 600
    answer_timeout: Seconds = 600
    idle_timeout: Seconds = 900
    list_ttl: SecondsOrZero = 30
    max_message_bytes: Count = MAX_MESSAGE_BYTES
    header_params: dict[str, dict[str, str]] = {}
    sign_in: Literal["shared", "caller"] | None = None
    sign_in_client: SignInClient | None = None
    per_caller: dict[str, CallerSettings] = {}  # once checked, only the entries' `env` and `headers`
    tools: ToolPatterns | None = None
    caller_tools: dict[str, ToolPatterns] = {}  # not a key: the `tools` of the entries of `per_caller`
    allow: tuple[str, ...] | None = None
    next: "RolloutSettings | None" = None
    secrets: tuple[str, ...] = ()  # not a key: the values above that must not be shown, longest first

    @property
    def sides(self) -> "list[ServerSettings]":
        return [self, self.next.server] if self.next else [self]

    @property
    def front(self) -> FrontSettings:
        return FrontSettings(
            name=self.name,
            allow=self.allow,
            forward_auth=self.forward_auth,
            isolate_callers=self.isolate_callers or any(side.sign_in == "caller" for side in self.sides),
            queue_timeout=max(side.queue_timeout for side in self.sides),
            answer_timeout=self.answer_timeout,
            max_message_bytes=self.max_message_bytes,
            handles=self.handle_names.as_tuple() if self.sessions == "handles" else None,
            has_command=any(side.command for side in self.sides),
            keyed_callers=frozenset(
                name for side in self.sides for name in side.per_caller if side.has_own_credentials(name)
            ),
        )

    @property
    def filters(self) -> ToolFilters:
        return ToolFilters(self.tools, self.caller_tools)

    @property
    def finds_era(self) -> bool:
        """Whether the bridge may speak to the server in either era."""
        return self.era in ("auto", "client")

    @property
    def keeps_state(self) -> bool:
        """Whether an upstream session holds state that its client would miss."""
        return self.sessions in ("sticky", "handles")

    def env_for(self, caller_name: str) -> dict[str, str]:
        return self.env | self.per_caller.get(caller_name, _NOTHING_MORE).env

    def headers_for(self, caller_name: str) -> dict[str, str]:
        """A caller's `headers`, with their names in lower case."""
        own = self.per_caller.get(caller_name, _NOTHING_MORE).headers
        return {name.lower(): value for headers in (self.headers, own) for name, value in headers.items()}

    def has_own_credentials(self, caller_name: str) -> bool:
        """Whether the server sees a caller as someone else than it sees the others."""
        own = self.per_caller.get(caller_name, _NOTHING_MORE)
        return self.sign_in == "caller" or bool(own.env or own.headers)

    def key_holder(self, caller_name: str) -> str | None:
        """Whose credentials may be why the server turns a caller away. None for the server's own.

        That is the caller's name, or "" for all who lack what `per_caller` gives to others.
        """
        if self.has_own_credentials(caller_name):
            return caller_name
        common = len(self.env), len(self.headers_for(""))
        adds = any(
            (len(self.env_for(name)), len(self.headers_for(name))) != common for name in self.per_caller
        )
        return "" if adds else None

    def isolates(self, caller_name: str) -> bool:
        """Whether a caller's upstream sessions are kept from all others."""
        return self.sessions != "single" and (self.isolate_callers or self.has_own_credentials(caller_name))

    def redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[secret]")
        return text

    def too_large(self) -> BridgeError:
        text = f"The server sent a message over max_message_bytes ({self.max_message_bytes})."
        return self.error("too_large", text, may_have_run=True)


class Share(Table, frozen=True, kw_only=True):
    """The keys of a `next` table that say which calls go to the next side, and how it is watched."""

    percent: Annotated[float, Meta(ge=0, le=100)] = 0
    callers: tuple[str, ...] = ()
    mirror: bool | tuple[str, ...] = False
    mirror_ignore: tuple[str, ...] = ()
    fallback: bool = False
    max_error_percent: Annotated[float, Meta(ge=0, le=100)] | None = None


class RolloutSettings(Share, frozen=True, kw_only=True):
    """A `[servers.NAME.next]` table: the next side's settings, and its share of the calls."""

    server: ServerSettings
    digest: str = ""  # of the keys whose change lifts a rollback


class GroupSettings(Table, frozen=True, kw_only=True):
    """A `[groups.NAME]` table: the servers that are served as one."""

    servers: Annotated[tuple[str, ...], Meta(min_length=1)]  # once checked, without "*"


class Jwt(Table, frozen=True, kw_only=True):
    """The `[auth.jwt]` table: which JWTs are accepted, and which claim names the caller."""

    issuer: str
    jwks_url: str | None = None
    scopes: tuple[str, ...] = ()
    advertised_scopes: tuple[str, ...] | None = None
    audience: str | None = None
    caller_claim: str = "sub"
    ca_file: str | None = None


class ProxyHeader(Table, frozen=True, kw_only=True):
    """The `[auth.header]` table: the header in which a trusted proxy names the caller."""

    name: str
    trusted_proxies: Annotated[tuple[str, ...], Meta(min_length=1)]


class Auth(Table, frozen=True, kw_only=True):
    """The `[auth]` table: the ways in which callers are authenticated."""

    tokens: dict[str, str] = {}
    jwt: Jwt | None = None
    header: ProxyHeader | None = None
    anonymous: bool = False

    @property
    def identifies(self) -> bool:
        """Whether callers can have names."""
        return bool(self.tokens or self.jwt or self.header)


class Fleet(Table, frozen=True, kw_only=True):
    """The `[fleet]` table: how replicas reach each other."""

    advertise: str
    directory: str | None = None
    ca_file: str | None = None


class Tracing(Table, frozen=True, kw_only=True):
    """The `[tracing]` table: where spans are sent."""

    endpoint: str | None = None
    headers: dict[str, str] = {}


class Settings(Table, frozen=True, kw_only=True):
    """The whole configuration: the file's top-level keys, and its tables."""

    version: Literal[1] = 1
    servers: tuple[ServerSettings, ...] = ()
    groups: dict[str, GroupSettings] = {}
    listen: Annotated[tuple[str, ...], Meta(min_length=1)] = (DEFAULT_LISTEN,)
    admin_listen: str | None = None
    admin_allow: tuple[str, ...] | None = None
    public_url: str | None = None
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    tls_cert: str | None = None
    tls_key: str | None = None
    state_dir: str | None = None
    secret_file: str | None = None
    max_message_bytes: Count = MAX_MESSAGE_BYTES
    max_memory_bytes: Annotated[int, Meta(ge=2**20)] = MAX_MEMORY_BYTES
    max_connections: Count = 10_000
    drain_timeout: SecondsOrZero = 30
    upgrade_timeout: SecondsOrZero = 3600
    control_socket: str | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    auth: Auth = Auth()
    fleet: Fleet | None = None
    tracing: Tracing | None = None
    notes: tuple[str, ...] = ()  # not a key: what was not carried over from a client's file
    dropped: dict[str, str] = {}  # not a key: why each of its entries that is in use has no server here
