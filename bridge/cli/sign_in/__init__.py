"""Signing in, on the user's side.

login.py       the `login` command
logout.py      the `logout` command
targets.py     whose sign-in those two change: the user's own, a caller's at a bridge, or a daemon's
own.py         the user's own sign-ins, which `stdio`, `check`, `tools` and `call` use too
on_demand.py   the middleware that signs in when a server asks for it
browser.py     one sign-in in the browser
redirect.py    the loopback listener to which the browser comes back
detection.py   finds out whether a URL wants a sign-in

All but the first four need an HTTP client, and so are imported only when they are used.
"""
