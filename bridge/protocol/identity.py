"""What a server says of itself."""

from msgspec import Raw, Struct

from bridge.protocol.fields import Fields, as_object, fields, member, raw, read, without
from bridge.protocol.revisions import MODERN, SERVER_INFO

_NOT_OFFERED = (Raw(b"null"), Raw(b"false"))


class Identity(Struct, frozen=True):
    revision: str
    info: Raw
    capabilities: Fields
    extra: Fields  # `instructions`, `_meta`, and whatever else its opening result held
    # The rest is not the server's word. It comes from the settings of the generation that reached it.
    shared: bool = False  # all clients use one upstream session
    stateful: bool = False  # an upstream session holds state that its client would miss
    list_ttl: float = 0
    idle_timeout: float = 0

    def offers(self, capability: str, flag: str | None = None) -> bool:
        if flag is None:
            return capability in self.capabilities
        return read(member(self.capabilities, capability), flag, bool) is True


def from_initialize(result: Fields, name: str) -> Identity:
    return _identity(read(result, "protocolVersion", str) or "", member(result, "serverInfo"), result, name)


def from_discover(result: Fields, name: str) -> Identity:
    return _identity(MODERN, member(member(result, "_meta"), SERVER_INFO), result, name)


def _identity(revision: str, info: Fields, result: Fields, name: str) -> Identity:
    """Sloppy fields are put right, since strict clients would drop the whole result."""
    for key, default in fields(name=name, version="unknown").items():
        if read(info, key, str) is None:
            info[key] = default
    capabilities = {
        key: raw(as_object(value) or {})
        for key, value in member(result, "capabilities").items()
        if value not in _NOT_OFFERED
    }
    extra = without(result, "protocolVersion", "supportedVersions", "serverInfo", "capabilities")
    if read(extra, "instructions", str) is None:
        extra.pop("instructions", None)
    return Identity(revision, raw(info), capabilities, extra)
