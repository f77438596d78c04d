"""MCP as pure functions and tables. Nothing here does I/O.

replies.py        a reply, and the exception that carries one
raw_json.py       JSON objects, decoded one level deep
jsonrpc.py        messages, and how they are read and written
framing.py        stdio lines and SSE events
revisions.py      one row for each revision: its era, features and methods
envelope.py       a modern request's `_meta`
headers.py        the `Mcp-*` headers
capabilities.py   what a client and a server declare
questions.py      elicitation, sampling and roots
notifications.py  change notifications, and their filters
tasks.py          tasks in each era
handles.py        the tools that `sessions = "handles"` adds
era_detection.py  what a server's replies say of its era
strictness.py     what strict clients refuse in a result, and its repair
to_legacy.py      translation for legacy clients
to_modern.py      translation for modern clients

A JSON object is kept as *fields*: a dict one level deep whose values stay undecoded. So whatever the bridge
does not need to change (unknown keys, schemas, the digits of a number) passes through as it was sent.
An *ability* is one kind of question that a client can answer, such as `elicitation.url`. A *profile* is a
client's capabilities, reduced to what changes a server's behaviour.
"""
