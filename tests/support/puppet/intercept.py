"""Making an HTTP puppet misbehave."""

import json


def error_body(message, code=-32000, id=None):
    return json.dumps({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}})


def own_error(message, code):
    """A body for `intercept`: an error that bears the id of the request that it answers."""
    return lambda request: error_body(message, code, request.message["id"])


def intercept(it, wanted, *answer, **headers):
    """Answer so in the puppet's place. `wanted` is a JSON-RPC method, an HTTP one, or a predicate."""

    def hook(request):
        hit = (
            wanted(request)
            if callable(wanted)
            else wanted in (request.command, request.message.get("method"))
        )
        if hit:
            request.answer(*(part(request) if callable(part) else part for part in answer), **headers)
        return hit

    it.http.intercept = hook


def posts(it, method):
    return [request for request in it.http.requests if request.message.get("method") == method]
