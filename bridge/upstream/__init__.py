"""The side of the bridge that faces servers. In this package a bare "session" is an upstream session.

pooled.py         `PooledUpstream`: leases a session for each call, and runs the call there. Start here.
context.py        what a generation's sessions share, and what has been learned of the server
known_eras.py     the eras that the server speaks, and those that its tools need
era_recovery.py   what follows when a call was made in the wrong era
healing.py        replaces a session whose server has hung
checks.py         asks a server whether it works, on behalf of its health
findings.py       the file in which what has been learned is kept
pool/             which session a call runs on
opening/          how a session is opened
session.py        the life cycle of a session, in either era
users.py          whether the clients of a session have gone
legacy/           sessions with legacy servers
modern/           sessions with modern servers
multiplexer.py    keeps apart the clients that share a session
subscriptions.py  the subscribers that a session feeds
tool_catalog.py   what must be known of a tool before it is called
list_cache.py     cached pages of lists
connection.py     matches replies to requests
transports/       stdio and the HTTP transports
server_log.py     a server's stderr and other stray text
child_environment.py  the variables that a command inherits

A *transport* moves messages, and a *connection* matches replies to requests over one. A *dialect* is a way to
speak to a server: "modern", "legacy" or "sse". A *pool* is the sessions that some calls may share, with the
calls that wait for them. A server is *interactive* once it is known to ask questions.
"""
