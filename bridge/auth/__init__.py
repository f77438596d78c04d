"""Decides who may come in: from which hosts and web pages, as which caller, and to which server.

origin.py             the `Host` and `Origin` checks, and CORS
authenticator.py      names a request's caller, and checks that it is allowed
jwt.py                verifies JWTs, and fetches their issuer's keys
resource_metadata.py  what OAuth clients are told about how to get a token
"""
