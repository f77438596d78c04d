"""mcp-bridge lets an MCP client of either era use an MCP server of either era.

The `mcp-bridge` command is the interface. These modules are not, and change without notice.

    http ─▶ auth ─▶ front ─▶ middleware ─▶ rollout ─▶ generation ─▶ pool ─▶ upstream session ─▶ transport
                      ▲                                                          │
                      └───────────────── peer.ask(), peer.notify() ──────────────┘

The code, the logs and the manual use twelve concepts, which are defined here and nowhere else.

era          *Modern* is revision 2026-07-28 and later, with no handshake, no sessions and no requests from a
             server. *Legacy* is every earlier revision.
front        The side of the bridge that faces clients. There is one for each era.
upstream     Anything with `call(call, peer)`. The innermost one faces a server.
call         One request of a client, without its era or connection. It carries its *caller*, the
             authenticated identity.
peer         The way back to a call's client: `ask` and `notify`.
question     A request from a server to its client: elicitation, sampling or roots.
parked call  A call that goes on running while its modern client is away answering a question.
session      A *client session* is a legacy client's, with the bridge. An *upstream session* is an open
             connection from the bridge to a server.
lease        One call's hold on a pooled upstream session, which makes a question's owner certain.
generation   A server under one set of settings. A reload or a rollout makes another.
token        Sealed state that a client carries: a `requestState`, or the id of a session, task or handle.
middleware   A function that wraps an upstream and returns one.
"""

__version__ = "0.2.0"
