"""Change notifications, and the filters with which listeners choose among them."""

from msgspec import Struct

from bridge.protocol.fields import read
from bridge.protocol.identity import Identity
from bridge.protocol.jsonrpc import Notification

TOOLS_CHANGED = "notifications/tools/list_changed"
RESOURCE_UPDATED = "notifications/resources/updated"

# Each list's notification, with its capability. Its flag in a filter is `<capability>_list_changed`.
LIST_CHANGES = {
    TOOLS_CHANGED: "tools",
    "notifications/prompts/list_changed": "prompts",
    "notifications/resources/list_changed": "resources",
}


class Filter(Struct, frozen=True, rename="camel", omit_defaults=True):
    tools_list_changed: bool = False
    prompts_list_changed: bool = False
    resources_list_changed: bool = False
    resource_subscriptions: tuple[str, ...] = ()

    def supported_by(self, server: Identity) -> "Filter":
        return Filter(
            self.tools_list_changed and server.offers("tools", "listChanged"),
            self.prompts_list_changed and server.offers("prompts", "listChanged"),
            self.resources_list_changed and server.offers("resources", "listChanged"),
            tuple(dict.fromkeys(self.resource_subscriptions))
            if server.offers("resources", "subscribe")
            else (),
        )

    def admits(self, change: Notification) -> bool:
        if change.method == RESOURCE_UPDATED:
            # An update may name a sub-resource of the one subscribed to.
            uri = read(change.params, "uri", str) or ""
            return any(
                uri == wanted or uri.startswith(wanted.removesuffix("/") + "/")
                for wanted in self.resource_subscriptions
            )
        kind = LIST_CHANGES.get(change.method)
        return kind is not None and bool(getattr(self, f"{kind}_list_changed"))
