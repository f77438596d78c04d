"""The long-running process, which joins the listeners to the configured servers.

To *drain* is to take no new call, while those in flight finish.

lifecycle.py  starts, reloads, drains and stops
signals.py    what each signal does
systemd.py    inherited sockets, notifications and the watchdog
app.py        the ASGI applications, which admit each request and hand it on
health.py     the routes for health checks and OAuth metadata
context.py    the state that the routes read
policy.py     the settings for requests, which a reload replaces whole
"""
