"""The legacy clients that keep a server from doing without the bridge."""

from msgspec import Struct

from bridge.admin.humanize import listed
from bridge.telemetry.usage import ClientUse, Usage, modern_since

_NAMED_CLIENTS, _NAMED_CALLERS = 5, 3


class LegacyUse(Struct):
    """One caller's use of one legacy client."""

    client: str
    version: str
    revision: str
    caller: str  # empty for an anonymous one
    last: float


class LegacyClients:
    """Sorts the legacy clients since `start` into those that hold out, and those that only fell back once.

    A client has fallen back if it has been modern since, and has had no other legacy spell in that time.
    """

    def __init__(self, usage: Usage, start: float) -> None:
        self.holdouts: list[LegacyUse] = []  # the most recent first
        self.fallen_back: list[LegacyUse] = []  # likewise
        by_name: dict[str, list[ClientUse]] = {}
        for client in usage.clients:
            by_name.setdefault(client.program.name, []).append(client)
        excused, others = [0.0], [0.0]  # when calls were last translated
        for client in usage.clients:
            program, namesakes = client.program, by_name[client.program.name]
            for caller, use in client.callers.items():
                fell_back = False
                if program.era == "legacy" and use.last > start:
                    fell_back = (
                        use.earlier_spell <= start and modern_since(program, caller, namesakes) > use.last
                    )
                    found = LegacyUse(program.name, program.version, program.revision, caller, use.last)
                    (self.fallen_back if fell_back else self.holdouts).append(found)
                (excused if fell_back else others).append(use.translated)
        for each in self.holdouts, self.fallen_back:
            each.sort(key=lambda use: -use.last)
        # When a call was last translated for anybody but a client that fell back
        self.last_translated = max(others) if max(excused) >= usage.translated.last else usage.translated.last


def named(uses: list[LegacyUse]) -> str:
    """Such as "ide 1.4 (ada, bob), bot 3", in the order of `uses`."""
    callers: dict[str, dict[str, None]] = {}
    for use in uses:
        callers.setdefault(f"{use.client or '(unnamed)'} {use.version}".strip(), {})[use.caller] = None
    clients = [
        f"{client} ({listed([name or 'anonymous' for name in names], _NAMED_CALLERS)})"
        if any(names)
        else client
        for client, names in callers.items()
    ]
    return listed(clients, _NAMED_CLIENTS)
