"""What the admin listener serves: the *status* of each server now, and the *report* of how it has been used.

app.py       the routes
page/        the page at `/`
chart.py     the page's chart of traffic
status.py    `/status`
sides.py     the sides of a server, in the report
verdict.py   whether a server still needs the bridge
holdouts.py  the legacy clients that stand in the way
sessions.py  `/sessions`, which lists one server's upstream sessions
report.py    `/report`, with its verdict on whether each server still needs the bridge
humanize.py  numbers, times and untrusted text, for a person to read
"""
