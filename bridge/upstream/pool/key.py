"""What a server is offered of a client's capabilities, and so which clients share its upstream sessions."""

from pathlib import Path

from msgspec import Raw, Struct

from bridge.core.interface import ANONYMOUS, Caller, Client
from bridge.core.settings import ServerSettings
from bridge.protocol.capabilities import FORM, ROOTS, SAMPLING, SAMPLING_CONTEXT, SAMPLING_TOOLS, URL, Profile
from bridge.protocol.raw_json import Fields, as_object, canonical, without
from bridge.protocol.revisions import Era
from bridge.protocol.tasks import with_extension

_QUESTIONS = frozenset({FORM, URL, SAMPLING, SAMPLING_TOOLS, SAMPLING_CONTEXT})


class PoolKey(Struct, frozen=True):
    """Names a pool. Calls with equal keys may share an upstream session."""

    caller: Caller
    profile: Profile = Profile()
    client_session: bytes = b""  # the legacy client that has the session to itself
    modern: bool = False  # a modern server is told the capabilities with each request
    handle: bytes = b""
    for_copies: bool = False  # a mirror's copies share no session with real calls

    @property
    def era(self) -> Era:
        return "modern" if self.modern else "legacy"

    def in_era(self, era: Era) -> "PoolKey":
        """The pool that serves this legacy pool's clients in `era`."""
        if era == "legacy":
            return self
        return PoolKey(self.caller, modern=True, handle=self.handle, for_copies=self.for_copies)


class Offers:
    """Applies a server's settings to a client's capabilities: what is declared upstream, in which pool."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._single = settings.sessions == "single"
        asks = settings.interactive is not False
        roots = {ROOTS} if settings.roots == "upfront" or (asks and settings.roots == "client") else set()
        # `allowed` are the questions that may reach a client where their owner is never in doubt.
        # `relayed` are those that may reach a client from a shared session.
        self.allowed = frozenset(_QUESTIONS if asks else ()) | roots
        self.relayed = self.allowed - {ROOTS} if settings.roots == "upfront" else self.allowed
        if self._single:
            self.relayed &= {FORM, URL, SAMPLING}
        self.configured_roots = b""
        if isinstance(settings.roots, tuple):
            paths = [Path(root).absolute() for root in settings.roots]
            listed = [{"uri": path.as_uri(), "name": path.name or "/"} for path in paths]
            self.configured_roots = canonical({"roots": listed})

    def has_own_session(self, client: Client) -> bool:
        """Whether `client` gets an upstream session to itself, if the server is legacy."""
        return client.client_session is not None and not self._single

    def can_ask(self, key: PoolKey) -> bool:
        """Whether the sessions of a pool offer the server any question that would reach a client."""
        return bool(key.profile.abilities & self.relayed)

    def asks_upfront(self, client: Client) -> bool:
        return self._settings.roots == "upfront" and ROOTS in client.profile.abilities

    def legacy_key(self, client: Client, upfront_roots: bytes = b"") -> PoolKey:
        """The key of the pool that serves `client`, if the server is legacy."""
        caller = client.caller if self._settings.isolates(client.caller.name) else ANONYMOUS
        if client.client_session is not None and not self._single:
            return PoolKey(caller, Profile(roots=self.configured_roots), client.client_session.nonce)
        abilities = self.relayed if self._single else client.profile.abilities & self.relayed
        if self.configured_roots or self.asks_upfront(client):
            abilities |= {ROOTS}
        extensions = b"" if self._single else client.profile.extensions
        profile = Profile(abilities, extensions, self.configured_roots or upfront_roots)
        return PoolKey(caller, profile, for_copies=client.is_stand_in)

    def declared(self, client: Client) -> Fields:
        """The client's own capabilities, less those that the settings withhold."""
        withheld = [name for name in (FORM, SAMPLING, ROOTS) if name not in self.allowed]
        keys = [name.partition(".")[0] for name in withheld]
        declared = without(as_object(client.capabilities) or {}, *keys)
        return declared | {ROOTS: Raw(b"{}")} if self.configured_roots else declared

    def declared_to_modern(self, client: Client, tasks: bool = False) -> Fields:
        """What a modern server is told. With `tasks`, the bridge takes tasks on a legacy client's behalf."""
        declared = self.declared(client)
        if client.era == "modern":
            return declared
        if ROOTS in declared:
            declared[ROOTS] = Raw(b"{}")
        return with_extension(declared, tasks)
