"""The base for a middleware's stand-in for a call's peer."""

from bridge.core.interface import CallPeer, GenerationLabels
from bridge.protocol.jsonrpc import Notification, Reply
from bridge.protocol.questions import Question
from bridge.protocol.tasks import TaskState


class RelayingPeer(CallPeer):
    """A peer that passes everything on to another. A subclass overrides only what it changes."""

    def __init__(self, peer: CallPeer) -> None:
        self._peer = peer

    def before_sending(self) -> None:
        self._peer.before_sending()

    async def ask(self, question: Question) -> Reply:
        return await self._peer.ask(question)

    def notify(self, notification: Notification) -> None:
        self._peer.notify(notification)

    def show_task(self, state: TaskState) -> None:
        self._peer.show_task(state)

    def served_by(self, generation: GenerationLabels) -> None:
        self._peer.served_by(generation)
