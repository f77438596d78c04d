"""Opens upstream sessions.

handshake.py    opens a session, by the attempts that the ladder offers
ladder.py       what is tried next when an attempt fails
link.py         a connection, until the handshake has made a session of it
probe_noise.py  keeps a refused probe's stack trace out of the log
"""
