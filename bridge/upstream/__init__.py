"""The side that faces servers.

A *transport* moves bytes, and a *connection* matches replies to requests over one. A *session* is a
connection to a legacy server after its handshake. A *lease* is one call's stay on a session; on an
*interactive* server, one that asks questions, it keeps other askable calls out, which is what makes a
question's owner certain. A *pool* is the sessions of one caller and profile, with the calls that wait
for them.
"""
