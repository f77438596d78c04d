"""The long-running process, which joins the listeners to the configured servers.

To *drain* is to let the calls in flight finish, before a stop.

lifecycle.py  starts, reloads, drains and stops
restart.py    how a lone bridge drains without refusing a call
upgrader.py   joins an upgrade to the listeners and routes
service.py    what each signal and command does
control.py    the control socket, by which commands come
tapping.py    serves `tap`
sign_in.py    serves `login` and `logout`
server_restart.py  serves `restart`, which replaces one server's upstream sessions
systemd.py    inherited sockets, notifications and the watchdog
app.py        the ASGI applications, which admit each request and hand it on
member_requests.py  takes a group's request to the process that holds a member's state
health.py     the routes for health checks and OAuth metadata
context.py    the state that the routes read
policy.py     the settings for requests, which a reload replaces whole
"""
