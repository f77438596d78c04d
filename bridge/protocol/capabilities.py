"""What each side declares: a client's `Profile`, and a server's `ServerDescription`."""

from collections.abc import Iterable

from msgspec import Raw, Struct

from bridge.protocol.raw_json import Fields, as_object, canonical, fields, member, raw, read, without
from bridge.protocol.revisions import SERVER_INFO, TASKS_EXTENSION, Era, Revision

# Each ability is named by its path in a client's capabilities.
FORM = "elicitation.form"
URL = "elicitation.url"
SAMPLING = "sampling"
SAMPLING_TOOLS = "sampling.tools"
SAMPLING_CONTEXT = "sampling.context"
ROOTS = "roots"

_NOT_OFFERED = (Raw(b"null"), Raw(b"false"))


class Profile(Struct, frozen=True):
    """A client's capabilities, reduced to what changes a server's behaviour."""

    abilities: frozenset[str] = frozenset()
    extensions: bytes = b""  # canonical JSON
    roots: bytes = b""  # a `roots/list` result that the bridge answers with, as canonical JSON
    tasks: bool = False  # the client declares the tasks extension


def profile_of(capabilities: Fields) -> Profile:
    abilities = set()
    if (elicitation := as_object(capabilities.get("elicitation"))) is not None:
        # An empty object means form mode only (client/elicitation, "Capabilities").
        modes = {mode for mode in ("form", "url") if as_object(elicitation.get(mode)) is not None}
        abilities |= {f"elicitation.{mode}" for mode in modes or {"form"}}
    if (sampling := as_object(capabilities.get("sampling"))) is not None:
        features = [name for name in ("tools", "context") if as_object(sampling.get(name)) is not None]
        abilities |= {SAMPLING, *(f"sampling.{name}" for name in features)}
    if as_object(capabilities.get("roots")) is not None:
        abilities.add(ROOTS)
    extensions = without(member(capabilities, "extensions"), TASKS_EXTENSION)
    tasks = TASKS_EXTENSION in member(capabilities, "extensions")
    return Profile(frozenset(abilities), canonical(extensions) if extensions else b"", tasks=tasks)


def capabilities_for(abilities: Iterable[str]) -> dict[str, dict[str, object]]:
    capabilities: dict[str, dict[str, object]] = {}
    for ability in sorted(abilities):
        name, _, feature = ability.partition(".")
        capabilities.setdefault(name, {}).update({feature: {}} if feature else {})
    return capabilities


def offer(profile: Profile) -> dict[str, object]:
    """The capabilities that the bridge declares when it opens a legacy upstream session for `profile`."""
    capabilities: dict[str, object] = {**capabilities_for(profile.abilities)}
    if FORM in profile.abilities and URL not in profile.abilities:
        capabilities["elicitation"] = {}  # the spelling that 2025-06-18 knows too
    if profile.extensions:
        capabilities["extensions"] = Raw(profile.extensions)
    return capabilities


def plainer(capabilities: Fields, revision: Revision) -> Fields:
    """A client's capabilities in their first form, which even a strict parser of `revision` takes."""
    abilities, plain = profile_of(capabilities).abilities, {}
    if FORM in abilities and revision.elicitation:
        plain["elicitation"] = raw({})
    if SAMPLING in abilities:
        plain["sampling"] = raw({})
    if ROOTS in abilities:
        announces = read(member(capabilities, ROOTS), "listChanged", bool)
        plain[ROOTS] = raw({"listChanged": True} if announces else {})
    return plain


class ServerDescription(Struct, frozen=True):
    """What a server says of itself, in `initialize` or `server/discover`."""

    revision: Revision
    info: Raw
    capabilities: Fields
    extra: Fields  # `instructions`, `_meta`, and whatever else its opening result contained
    # The remaining fields come from the settings of the generation that reached the server.
    shared: bool = False  # all clients use one upstream session
    stateful: bool = False  # an upstream session holds state that its client would miss
    list_ttl: float = 0
    idle_timeout: float = 0

    @property
    def era(self) -> Era:
        return self.revision.era

    def offers(self, capability: str, flag: str | None = None) -> bool:
        if flag is None:
            return capability in self.capabilities
        return read(member(self.capabilities, capability), flag, bool) is True


def from_initialize(revision: Revision, result: Fields, name: str) -> ServerDescription:
    return _description(revision, member(result, "serverInfo"), result, name)


def from_discover(revision: Revision, result: Fields, name: str) -> ServerDescription:
    return _description(revision, member(member(result, "_meta"), SERVER_INFO), result, name)


def _description(revision: Revision, info: Fields, result: Fields, name: str) -> ServerDescription:
    """Build a description, and correct sloppy fields, since strict clients would drop the whole result."""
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
    return ServerDescription(revision, raw(info), capabilities, extra)
