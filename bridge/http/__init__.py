"""The HTTP/1.1 server. Nothing here knows of eras or sessions.

A *listener* is a listening socket. An *exchange* is one request and its response.

listeners.py     binds or inherits the listeners
acceptor.py      accepts connections, within limits, and closes them at a stop
connection.py    serves one connection, on hypercorn
exchange.py      reads one request, and writes its response
request_body.py  reads a body, as fast as there is memory for it
"""
