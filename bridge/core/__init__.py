"""What fronts and upstreams share.

A *caller* is an authenticated identity; without authentication there is one, the anonymous caller.
A *call* is any request that a front hands to an upstream, with a *peer* as the way back to its client.
A *token* is a value that the bridge seals, gives to a client, and trusts when it comes back.
"""
