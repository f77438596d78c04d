"""HTTP/1.1, as a server and as a client. Nothing here knows of eras or sessions.

A *listener* is a listening socket. An *exchange* is one request and its response.

listeners.py           binds or inherits the listeners
acceptor.py            accepts connections, within limits, and closes them at a stop
connection.py          serves one connection
hypercorn_protocol.py  the protocol on that connection
plain_request.py       reads an ordinary call without hypercorn, for speed
exchange.py            reads one request, and writes its response
request_body.py        reads a body, as fast as there is memory for it
client_connection.py   a connection to a server's URL or to another replica
response_reader.py     parses a response on it
header_lines.py        writes headers, for either side
"""
