"""The protocol as pure functions and tables. Nothing here does I/O.

A JSON object is held as *fields*: a dict one level deep whose values stay undecoded. So whatever the
bridge does not need to change (unknown keys, schemas, the digits of a number) passes through as sent.
A *question* is a request from a server to its client. A *profile* is a client's capabilities, reduced
to what changes a server's behaviour.
"""
