"""What all the servers of a process share."""

from collections.abc import Callable, Sequence

from msgspec import Struct, field

from bridge.core.limits import Descriptors
from bridge.core.memory import Memory
from bridge.core.settings import ServerSettings
from bridge.core.succession import Succession
from bridge.core.taps import Taps
from bridge.core.tokens import Node, Sealer
from bridge.oauth.context import SignInContext
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.transports import TRANSPORTS, TransportRow
from bridge.upstream.transports.reaper import Reaper


class ProcessContext(Struct, frozen=True):
    """The things that are made once, when the process starts, and given to every server and generation."""

    state_dir: str | None
    sealer: Sealer
    reaper: Reaper
    taps: Taps = field(default_factory=Taps)
    node: Node = field(default_factory=Node)
    memory: Memory = field(default_factory=Memory)
    descriptors: Descriptors = field(default_factory=Descriptors)
    sign_ins: SignInContext = field(default_factory=SignInContext)
    transports: Sequence[TransportRow] = TRANSPORTS
    findings_dir: str | None = None  # where what is learned of servers is kept, if there is no `state_dir`
    keeps_usage: bool = False  # this process is the one that writes the usage files in `state_dir`
    succession: Succession = field(default_factory=Succession)
    # Whether this process may open an upstream session, where a replica or a predecessor may have the only
    # one
    may_open: Callable[[ServerSettings, PoolKey], bool] | None = None
