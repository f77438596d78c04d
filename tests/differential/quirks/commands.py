"""Odd servers on stdio: how they open a session, and what their messages look like."""

import fcntl
import os
import sys
import time

from tests.differential.odd.server import (
    MODERN,
    QUESTIONS,
    SECONDS,
    TOOLS,
    Quirk,
    encode,
    error,
    is_modern,
    names,
    result,
    said,
)

PROBE = "server/discover"
LOG = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "hello"}}


def on(name, replies, **fields):
    """Reply to that method or tool with `replies(session, message)`."""

    def rpc(session, message):
        return replies(session, message) if name in names(message) else session.usual(message)

    return Quirk(rpc=rpc, **fields)


def edits(name, edit, **fields):
    """Pass each usual reply to that method or tool through `edit`."""
    return on(name, lambda session, message: map(edit, session.usual(message)), **fields)


def adds(name, members, **fields):
    return edits(name, lambda reply: reply | {"result": reply["result"] | members}, **fields)


def omits(name, *members, **fields):
    return edits(name, lambda reply: reply | {"result": without(reply["result"], *members)}, **fields)


def without(value, *members):
    return {key: each for key, each in value.items() if key not in members}


def first_sends(name, *extra, **fields):
    return on(name, lambda session, message: [*extra, *session.usual(message)], **fields)


def first_asks(name, question, **fields):
    def replies(session, message):
        yield from session.ask(question)
        yield from session.usual(message)

    return on(name, replies, **fields)


def raw(member, **fields):
    """Put JSON text that `json` would not write into the result of each call."""
    start = b'"result": {'
    return edits("echo", lambda reply: encode(reply).replace(start, start + member + b", ") + b"\n", **fields)


def lists(tool, **fields):
    return adds(
        "tools/list", {"tools": [*TOOLS, {"name": "odd", "inputSchema": {"type": "object"}} | tool]}, **fields
    )


def pages(table, **fields):
    """`table` maps each cursor to a slice of the tools and the next cursor."""

    def replies(_, message):
        part, cursor = table[message.get("params", {}).get("cursor")]
        return [result(message, {"tools": TOOLS[part], "nextCursor": cursor})]

    return on("tools/list", replies, **fields)


def refuses(unwanted, code=-32602, data=None, **fields):
    """Refuse each request for which `unwanted(session, params)` holds."""

    def rpc(session, message):
        if "id" in message and unwanted(session, message.get("params", {})):
            return [error(message, code, **{"data": data} if data else {})]
        return session.usual(message)

    return Quirk(rpc=rpc, **fields)


def probed(session):
    return session.seen[0]["method"] == PROBE


def probe_error(code, translates=True, **more):
    return on(PROBE, lambda _, message: [error(message, code, **more)], translates=translates)


def probe_result(value, **fields):
    return on(PROBE, lambda _, message: [result(message, value)], **fields)


def discovery(*versions):
    members = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private", "capabilities": {"tools": {}}}
    return members | {"supportedVersions": versions}


def refuses_the_probe_and_exits(_, message):
    yield error(message, -32601)
    sys.exit(1)


def calls_need_initialize(session, message):
    """As kglite 0.21.2 does. A probe holds the process to modern requests, though `initialize` succeeds."""
    if "id" not in message or message["method"] == "initialize":
        return session.usual(message)
    if not is_modern(message):
        refusal = error(message, -32602, "request _meta is missing or has malformed required fields")
        return [refusal] if probed(session) else session.usual(message)
    if message["method"] == "tools/call" and has_not_heard(session, "initialize"):
        return [error(message, -32600, "initialize is required")]
    return session.usual(message, "modern")


def starts_slowly(session, message):
    time.sleep(6 if len(session.seen) == 1 else 0)
    return calls_need_initialize(session, message)


def only_revision(revision, code=-32602, named=True):
    return refuses(
        lambda _, params: params.get("protocolVersion", revision) != revision,
        code,
        named and {"supported": [revision]},
        sdk="typescript",
        options={"revision": revision},
    )


def only_capabilities(capabilities):
    def unwanted(_, params):
        return any(capabilities.get(name) != value for name, value in params.get("capabilities", {}).items())

    return refuses(unwanted, sdk="typescript", options={"capabilities": capabilities})


def exits_unless(expected, **fields):
    def rpc(session, message):
        return session.usual(message) if expected(message) else sys.exit(1)

    return Quirk(rpc=rpc, **fields)


def runs_alone(session, message):
    """As a server does that opens a database, or listens at a fixed port."""
    if len(session.seen) == 1:
        fcntl.flock(os.open(f"{session.journal}.lock", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    return session.usual(message)


def has_not_heard(session, method):
    return all(each["method"] != method for each in session.seen)


def grows_in_silence(session, message):
    """Each call adds a tool, and no notification says so."""
    return [result(message, {"tools": TOOLS[: session.calls + 1]})]


def asks_twice_at_once(session, message):
    yield {"jsonrpc": "2.0", "id": "first", **QUESTIONS["sample"]}
    yield {"jsonrpc": "2.0", "id": message["id"], **QUESTIONS["form"]}
    answers = {each["id"]: each["result"] for each in (session.answers.get(timeout=SECONDS) for _ in "12")}
    yield result(message, said(f"run 1: {answers['first']['model']} {answers[message['id']]['action']}"))


def asks_for_a_retry(session, message):
    if message["params"].get("requestState") == "later":
        return session.usual(message)
    return [result(message, {"resultType": "input_required", "requestState": "later"})]


def own_code(code, **fields):
    """A legacy server's error, with a code that means something else to the bridge or the modern era."""

    def edit(reply):
        return reply | {"error": reply["error"] | {"code": code}}

    return edits("refuse", edit, steps="count refuse count", **fields)


def floods_stderr(session, message):
    print("\r".join(["working"] * 30_000), end="", file=sys.stderr, flush=True)
    return session.usual(message)


def task_that_lives_longer(session, message):
    """It takes three seconds, and each poll renews a time to live that began at two."""
    if message["method"] == PROBE:
        capabilities = {"tools": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}
        return [result(message, discovery(MODERN) | {"capabilities": capabilities})]
    if message["method"] not in ("tools/call", "tasks/get"):
        return session.usual(message)
    age = time.time() - vars(session).setdefault("began", time.time())
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(session.began + 1))
    task = {"taskId": "1", "createdAt": stamp, "lastUpdatedAt": stamp, "pollIntervalMs": 200}
    task |= {"ttlMs": 60_000, "status": "working", "resultType": "complete"}
    if message["method"] == "tools/call":
        task |= {"ttlMs": 2000, "resultType": "task"}
    elif age > 3:
        task |= {"status": "completed", "result": said("run 1: done") | {"resultType": "complete"}}
    return [result(message, task)]


OPENING = {
    "nothing odd": Quirk(steps="list echo form sample refuse"),
    "probe: invalid params": probe_error(-32602, data=""),
    "probe: internal error": probe_error(-32603),
    "probe: not initialized": probe_error(-32002),
    "probe: an own code that the modern era gave to versions": probe_error(-32022),
    "probe: unsupported, with legacy revisions": probe_error(-32022, data={"supported": ["2025-11-25"]}),
    "probe: an error with a null id": on(PROBE, lambda *_: [error({}, -32600)]),
    "probe: an empty result": probe_result({}),
    "probe: a null result": probe_result(None),
    "probe: a tool's error as the result": probe_result(said("Unknown method") | {"isError": True}),
    "probe: only legacy revisions": probe_result(discovery("2025-11-25")),
    # After these three, the specification forbids a modern client to fall back to `initialize`.
    "probe: only a future revision": probe_result(discovery("2099-01-01"), translates=False),
    "probe: an own code that the modern era gave to headers": probe_error(-32020, translates=False),
    "probe: an own code that the modern era gave to capabilities": probe_error(-32021, translates=False),
    "probe: exits": on(PROBE, lambda *_: sys.exit(0)),
    "probe: refuses, then exits": on(PROBE, refuses_the_probe_and_exits),
    "probe: refuses all that follows": refuses(lambda session, _: probed(session), -32600),
    "probe: succeeds, but calls need initialize": Quirk(rpc=calls_need_initialize),
    "probe: succeeds late, but calls need initialize": Quirk(rpc=starts_slowly, waits=True),
    "initialize: refuses all but 2025-06-18": only_revision("2025-06-18"),
    "initialize: refuses all but 2024-11-05, with the modern code": only_revision("2024-11-05", -32022),
    "initialize: refuses all but 2025-03-26, and names none": only_revision("2025-03-26", -32600, False),
    "initialize: refuses modes of elicitation": only_capabilities({"elicitation": {}, "sampling": {}}),
    "initialize: refuses every capability": only_capabilities({}),
    "initialize: answers 2024-11-05": adds("initialize", {"protocolVersion": "2024-11-05"}),
    "initialize: answers 2024-10-07": adds("initialize", {"protocolVersion": "2024-10-07"}, sdk="typescript"),
    "initialize: declares no tools": adds("initialize", {"capabilities": {}}),
    "initialize: nulls": adds(
        "initialize",
        {"capabilities": {"tools": {"listChanged": None}, "logging": None}, "instructions": None},
    ),
    "initialize: declares what it lacks": adds(
        "initialize", {"capabilities": {"tools": {}, "logging": {}, "prompts": {}, "resources": {}}}
    ),
    "initialize: logs first": first_sends("initialize", LOG),
    "initialize: pings first": first_asks("initialize", {"method": "ping"}),
    "initialized: answers it": first_sends("notifications/initialized", error({}, -32601)),
    "initialized: asks for roots and waits": first_asks(
        "notifications/initialized", {"method": "roots/list"}
    ),
    "exits at an id that is no small integer": exits_unless(
        lambda message: message.get("id", 0) in range(2**31)
    ),
    "exits at a method that it lacks": exits_unless(
        lambda message: (
            message["method"] in ("initialize", "notifications/initialized", "tools/list", "tools/call")
        )
    ),
    "only one process can run": Quirk(rpc=runs_alone, steps="list count form count"),
    "refuses requests until it is initialized": refuses(
        lambda session, params: (
            "clientInfo" not in params and has_not_heard(session, "notifications/initialized")
        )
    ),
    "serves only a client that it knows": refuses(
        lambda _, params: params.get("clientInfo", {}).get("name", "visitor") != "visitor",
        sdk="typescript",
        translates=False,
    ),
    "refuses _meta": refuses(lambda _, params: params.get("_meta")),
    "modern: nothing odd": Quirk(era="modern", steps="list echo form sample refuse"),
    "modern: discovery has no cache hints": omits(
        PROBE, "ttlMs", "cacheScope", "resultType", "_meta", era="modern"
    ),
    "modern: declares changes that it cannot send": adds(
        PROBE, {"capabilities": {"tools": {"listChanged": True}}}, era="modern"
    ),
    "modern: only one process can run": Quirk(rpc=runs_alone, era="modern", steps="list count form count"),
    "modern: exits at a legacy request": exits_unless(is_modern, era="modern"),
    "modern: also a future revision": adds(
        PROBE, {"supportedVersions": ["2099-01-01", MODERN]}, era="modern"
    ),
}

LINES = {
    "a banner": first_sends("initialize", b"Server running on stdio\n", b"\n", b"\x1b[32mready\x1b[0m\r\n"),
    "logs as JSON": first_sends("echo", {"level": 30, "msg": "hello"}, b"42\n", b"null\n", b"[]\n"),
    "a log line with the id of the call": on(
        "echo", lambda session, message: [{"id": message["id"], "msg": "begun"}, *session.usual(message)]
    ),
    "a line that is not UTF-8": first_sends("echo", b"caf\xe9\n"),
    "CRLF and padding": Quirk(frame=lambda message: b" \t" + encode(message) + b" \r\n"),
    "a byte order mark on a line of its own": first_sends("initialize", b"\xef\xbb\xbf\n"),
    "much stderr with no line end": on("echo", floods_stderr),
    "text that is not UTF-8": raw(b'"structuredContent": {"text": "caf\xe9"}'),
    "Unicode line separators": raw('"structuredContent": {"text": "a\u2028b\x85c"}'.encode()),
    "numbers beyond 64 bits": raw(b'"structuredContent": {"big": 123456789012345678901234567890}'),
    "a number beyond a float": raw(b'"structuredContent": {"big": 1e999}'),
    "a member twice": raw(b'"content": []'),
    "deep nesting": raw(b'"structuredContent": {"deep": %s}' % (b"[" * 150 + b"]" * 150)),
}

MESSAGES = {
    "the id as a string": edits("echo", lambda reply: reply | {"id": str(reply["id"])}),
    "the id as a float": edits("echo", lambda reply: reply | {"id": float(reply["id"])}, sdk="typescript"),
    "a null error beside the result": edits("echo", lambda reply: reply | {"error": None}),
    "a null result beside the error": edits(
        "refuse", lambda reply: reply | {"result": None}, steps="refuse echo"
    ),
    "a null method beside the result": edits("echo", lambda reply: reply | {"method": None}),
    "an unknown member beside the result": edits("echo", lambda reply: reply | {"took": 3}),
    "an error code as a string": edits(
        "refuse", lambda reply: reply | {"error": reply["error"] | {"code": "-31000"}}, steps="refuse echo"
    ),
    **{f"an error with the code {code}": own_code(code) for code in (-32000, -32600, -32601, -32603)},
    "an error with a code that the modern era has taken": own_code(-32022, translates=False),
    "replies twice": on("echo", lambda session, message: list(session.usual(message)) * 2),
    "replies to no request": first_sends("echo", result({"id": 9999}, {}), error({}, -32700)),
    "odd notifications": first_sends(
        "echo",
        {"jsonrpc": "2.0", "method": "odd/news", "params": [1]},
        LOG | {"params": None},
        LOG | {"params": {"level": "loud"}},
        LOG | {"id": None},
        {"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progressToken": None}},
        {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": [1]}},
    ),
    "pings during a call": first_asks("echo", {"method": "ping", "id": ""}),
    "pings with null params": first_asks("echo", {"method": "ping", "params": None}),
    "asks an unknown question": first_asks("echo", {"method": "odd/question"}),
    "asks twice at once, once with the id of the call": on("echo", asks_twice_at_once),
    "asks for roots during a list": first_asks("tools/list", {"method": "roots/list"}),
    "says that its list has changed whenever it lists": first_sends(
        "tools/list", {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}, steps="list echo list"
    ),
    "its list changes in silence": on(
        "tools/list", grows_in_silence, steps="list echo list", translates=False
    ),
    "nulls in a result": adds("echo", {"structuredContent": None, "_meta": None}),
    "a result with no content": edits(
        "echo", lambda reply: reply | {"result": {"structuredContent": reply["result"]}}, sdk="typescript"
    ),
    "a legacy result with a resultType of its own": adds("echo", {"resultType": "table"}),
    "the only page has an empty cursor": pages({None: (slice(None), ""), "": (slice(None), "")}),
    "the last page has an empty cursor": pages(
        {None: (slice(2), "2"), "2": (slice(2, None), ""), "": (slice(2), "2")}
    ),
    "an empty page, and a null cursor": pages({None: (slice(0), "0"), "0": (slice(None), None)}),
    "150 pages": pages(
        {None: (slice(None), "1"), "149": (slice(0), None)}
        | {str(n): (slice(0), str(n + 1)) for n in range(1, 149)}
    ),
    "a tool's schema misuses x-mcp-header": lists(
        {"inputSchema": {"type": "object", "properties": {"a": {"type": "array", "x-mcp-header": "a b"}}}},
        steps="list odd",
        translates=False,
    ),
    "nulls in a tool": lists({"description": None, "outputSchema": None, "annotations": None, "_meta": None}),
    "a tool's name is no header value": Quirk(steps=["thé vert", "a/b"]),
    "a tool is listed twice": lists({"name": "echo"}),
    "modern: a result with no serverInfo": omits("echo", "_meta", era="modern"),
    "modern: asks for a retry, with no question": on("echo", asks_for_a_retry, era="modern"),
    "modern: nulls beside a question": adds("form", {"requestState": None}, era="modern", steps="form"),
    "modern: a task's time to live grows": Quirk(
        era="modern", rpc=task_that_lives_longer, sdk="typescript", steps="task", waits=True
    ),
}

QUIRKS = OPENING | LINES | MESSAGES
