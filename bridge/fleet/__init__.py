"""Lets several replicas of the bridge serve as one. They share a secret, and optionally a directory.

A token that refers to live state names the replica that is its *owner*. A request that brings it to another
replica is *forwarded* there, in one *hop*. A client session's id names its *home* in the same way. Where no
token names a replica, as for a `sticky` or `single` upstream session, the one that holds a *lock* serves the
request. Locks are in the *directory*, which is Valkey or Redis, and expire unless their holders renew them.

router.py            decides which replica serves a request
forwarder.py         makes the hop
attempt.py           answers the client if the hop fails
relay.py             passes the owner's response on to the client
forwarded_header.py  the header that vouches for a hop
locks.py             what each lock covers, and what happens when it is lost
directory.py         takes and renews locks, and lists deleted client sessions
"""
