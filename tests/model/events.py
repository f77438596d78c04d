"""What the simulation must get to, under one seed or another."""

_ERAS = ("legacy", "modern")
_PAIRINGS = [f"{client} client, {server} server" for client in _ERAS for server in _ERAS]
_MODES = ("pooled", "sticky", "single")
_DRAWN = ("caller", "anonymous legacy client", "anonymous modern client")
_CHANGES = ("server replaced", "rollout begun", "share changed", "rolled back", "promoted")

# Each must happen under some seed, or the promises were kept only for want of a chance to break them.
EVENTS = {
    *(f"{mode}, interactive {asks}" for mode in _MODES for asks in (True, "auto")),
    # Calls and questions
    "list",
    "progress",
    "ping answered",
    "server's result",
    "server's error",
    "first round",
    "later round",
    "questions gathered",
    "question withdrawn",
    "answer delivered",
    "question answered for the client",
    "uncertain question refused",
    "undeclared question refused",
    "missing capability",
    # Retries
    "partial retry",
    "retry without answers",
    "concurrent retry",
    "response repeated",
    "retry after a disconnect",
    "stale state",
    "state with the wrong caller",
    "state with the wrong arguments",
    "state with the wrong seal",
    # Cancels
    "disconnect",
    "parked call abandoned",
    "cancel",
    "question after a cancel",
    "cancelled call answered",
    "cancelled call never answered",
    "session reused after a cancel",
    "server pinged",
    # Turns
    *(f"{mode}, in turns" for mode in _MODES),
    "call runs while another waits",
    "several calls wait on one session",
    "answer delivered while another call waits",
    "answer delivered out of turn",
    "question withdrawn while another call runs",
    "waiting call cancelled while others wait",
    "question refused in an overlap",
    # Sessions
    "calls side by side",
    "max_sessions reached",
    "parked call reclaimed",
    "crash",
    "reload with parked calls",
    "two generations at once",
    "question ended for a single server's successor",
    # The bridge's errors
    "busy, not_run",
    "expired, unknown",
    "interrupted, unknown",
    "invalid_answer, unknown",
    "server_exited, unknown",
    "start_failed, not_run",
    "timeout, unknown",
    # Every pairing
    *(
        f"{pairing}: {what}"
        for pairing in _PAIRINGS
        for what in ("answer delivered", "result", "error", "cancel")
    ),
    *(f"clients of both eras on one {era} process" for era in _ERAS),
    # Legacy clients
    *(f"legacy client, {era} server: progress" for era in _ERAS),
    "initialize failed",
    "calls side by side on a client's own session",
    "question on a call's stream",
    "question on the GET stream",
    "question withdrawn from a legacy client",
    "question ignored",
    "question answered twice",
    "question answered for a legacy client",
    "client's refusal delivered",
    "answer from another client",
    "legacy cancel",
    "legacy disconnect",
    "stream resumed",
    "session ended",
    "session ended with calls running",
    "sticky state lost",
    "legacy client: busy, not_run",
    "legacy client: expired, unknown",
    "legacy client: interrupted, unknown",
    "legacy client: invalid_answer, unknown",
    "legacy client: server_exited, unknown",
    "legacy client: start_failed, not_run",
    "legacy client: start_failed, unknown",
    "legacy client: timeout, unknown",
    "legacy client: unanswerable, unknown",
    # Modern servers
    *(f"{mode}, modern server" for mode in _MODES),
    *(
        f"{era} client, modern server: round without {part}"
        for era in _ERAS
        for part in ("questions", "state")
    ),
    "round repeated by its client",
    "modern server answered after a cancel",
    "modern server's undeclared question refused",
    # Servers that offer an era and refuse its calls
    "call refused before it ran",
    "a tool's error checked for a refusal",
    # Rollouts
    "rollout from legacy to modern",
    "rollout from modern to legacy",
    "rollout between session modes",
    "caller named for next",
    *(f"{who} drawn for {side}" for who in _DRAWN for side in ("current", "next")),
    *(f"{change} with parked calls" for change in _CHANGES),
    *(f"{change} with a modern server's round open" for change in _CHANGES),
    *(f"{era} client, modern server: retry on a side that has been removed" for era in _ERAS),
    *(f"{era} client, modern server: retry on the side that its caller has left" for era in _ERAS),
}
