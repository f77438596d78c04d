"""What a server says of itself."""

from msgspec import Raw, Struct

from bridge.protocol.fields import Fields, as_object, fields, member, raw, read, without

_NOT_OFFERED = (Raw(b"null"), Raw(b"false"))


class Identity(Struct, frozen=True):
    revision: str
    info: Raw
    capabilities: Fields
    extra: Fields  # `instructions`, `_meta`, and whatever else its opening result held

    def offers(self, capability: str, flag: str | None = None) -> bool:
        if flag is None:
            return capability in self.capabilities
        return read(member(self.capabilities, capability), flag, bool) is True


def from_initialize(result: Fields, name: str) -> Identity:
    """Read an `initialize` result. Sloppy fields are put right, since strict clients would drop it all."""
    info = member(result, "serverInfo")
    for key, default in fields(name=name, version="unknown").items():
        if read(info, key, str) is None:
            info[key] = default
    capabilities = {
        key: raw(as_object(value) or {})
        for key, value in member(result, "capabilities").items()
        if value not in _NOT_OFFERED
    }
    extra = without(result, "protocolVersion", "serverInfo", "capabilities")
    if read(extra, "instructions", str) is None:
        extra.pop("instructions", None)
    return Identity(read(result, "protocolVersion", str) or "", raw(info), capabilities, extra)
