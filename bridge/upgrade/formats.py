"""The messages between the processes of an upgrade. Each is a line of JSON.

Two different releases read these. So within a `VERSION`, a field can only be added, with a default.

The handover, on a socket whose descriptor is in `$MCP_BRIDGE_HANDOVER`:

    old process              successor
    `HandoverOffer`   -->
                      <--    `Progress`: it has begun, and has this pid
                      <--    `Progress`: it has read its configuration, and is ready
    `Commit`          -->    (from here, nobody accepts)
                      <--    `Progress`: it is now the main process, and accepts
    closes the socket

After that, over their link, the predecessor sends an `Update` every second, and gets a `Notice` in reply.
"""

from typing import Literal

from msgspec import Raw, Struct

from bridge.admin.status import ServerStatus
from bridge.core.interface import Loss
from bridge.core.settings import ToolFilters
from bridge.front.legacy.session_ids import Revocations
from bridge.front.legacy.session_store import ClientSettings
from bridge.routing.activity import Activity
from bridge.telemetry.carried_metrics import Samples
from bridge.telemetry.evidence import Evidence
from bridge.telemetry.usage import Usage
from bridge.upgrade.holdings import Holdings

VERSION = 1
VARIABLE = "MCP_BRIDGE_HANDOVER"

# Why a predecessor ended: it held nothing more, `upgrade_timeout` passed, it was told to stop, or it died.
Ending = Literal["finished", "timeout", "stopped", "killed"]


class HandedSocket(Struct):
    """A listening socket that the successor inherits."""

    descriptor: int
    inherited: bool  # the first process had it from a service manager, which keeps it open


class FixedKeys(Struct):
    """The settings that stay as they were at the start, since the sockets and the state directory do."""

    listen: tuple[str, ...]
    admin_listen: str | None
    control_socket: str | None
    state_dir: str | None


class HandoverOffer(Struct):
    """All that a successor needs in order to get ready."""

    version: int
    main: list[HandedSocket]
    admin: list[HandedSocket]
    control: HandedSocket | None
    usage_lock: int | None  # a descriptor
    links: dict[
        bytes, int
    ]  # the descriptor of the link to each process that will be a predecessor, by its run
    secrets: list[bytes]
    fixed: FixedKeys
    findings: dict[str, Raw]


class Progress(Struct):
    """The successor has taken a step, or has refused to."""

    pid: int
    release: str
    refusal: str | None = None
    need_restart: list[str] = []  # the fixed keys that its configuration would have changed


class Counts(Struct):
    """What a process has counted or noted since it last passed that on. All but metrics are by server."""

    usage: dict[str, Usage]
    ended: dict[str, Revocations]
    metrics: Samples
    losses: dict[str, dict[bytes, Loss]]  # of state, which clients are yet to be told of
    settings: dict[str, dict[bytes, ClientSettings]]  # of the client sessions that it has let go of
    evidence: dict[str, Evidence] = {}  # of the servers that have a rollout


class Snapshot(Struct):
    """What a predecessor has at one moment."""

    holdings: dict[str, Holdings]  # by server
    status: list[ServerStatus]
    gauges: Samples
    activity: Activity
    children: list[int]  # their process groups
    ending: Ending | None = None  # set in its last snapshot


class PredecessorRecord(Struct):
    """All that the main process knows of one predecessor."""

    run: bytes
    pid: int
    release: str
    since: float  # when it handed over, in seconds since the epoch
    snapshot: Snapshot


class Commit(Struct):
    """The old process has stopped accepting, and the successor is to take over."""

    predecessors: list[PredecessorRecord]  # oldest first; the last is the sender
    ancestors: list[bytes]
    counts: Counts  # all there are


class Update(Struct):
    """A predecessor's news."""

    snapshot: Snapshot
    counts: Counts


class ServerNotice(Struct):
    """How the main process runs one server."""

    identities: list[bytes]  # of the current side and of any next one; none while the server is being removed
    is_single: bool = False
    percent: float = 0  # with `callers`, the next side's share
    callers: tuple[str, ...] = ()
    allow: tuple[str, ...] | None = None
    filters: ToolFilters = ToolFilters()
    fallback: bool = False
    next_digest: str = ""  # when this changes, a rollback is lifted


class Notice(Struct):
    """What a predecessor needs of the main process's configuration. It also acknowledges an update."""

    secrets: list[bytes]
    upgrade_timeout: float
    servers: dict[str, ServerNotice]
    groups: dict[str, list[str]] = {}  # the members of each


class LocalHop(Struct):
    """What comes with a request that is forwarded over a link. It needs no seal, since links are private."""

    server: str
    caller: str
    peer: str | None
    forwarded: bool  # it came from another replica
    public_path: str
    from_group: bool = False  # if so, the request has no credentials, which the group has checked
