"""The rule that admits messages to memory: it keeps the bound, and some reader can always finish."""

from hypothesis import given
from hypothesis import strategies as st

from bridge.core.interface import ANONYMOUS, Caller
from bridge.core.limits import SMALL_MESSAGE_BYTES as CHUNK
from bridge.core.memory import Account, Memory
from bridge.protocol.framing import LineReader
from bridge.upstream.transports.inflow import pieces

LARGEST = 40  # chunks
SERVERS, CALLERS = st.sampled_from("st"), st.sampled_from("abcdef")


@given(
    st.integers(8, 400),
    st.lists(st.tuples(SERVERS, CALLERS, st.integers(2, LARGEST)), min_size=1, max_size=40),
    st.randoms(use_true_random=True),
)
def test_in_any_order_of_reading_and_draining_all_messages_finish_within_the_bound(limit, messages, chance):
    memory = Memory(limit * CHUNK * 4)
    region = memory.requests
    arriving = {Account(memory, at, Caller(name)).request(): size * CHUNK for at, name, size in messages}
    arrived = []
    while arriving:
        ready = [each for each in arriving if region.admits(each, is_partial=True)]
        assert ready or arrived, "every reader waits for another"
        if not ready or (arrived and chance.random() < 0.02):
            arrived.pop(chance.randrange(len(arrived))).release()
            continue
        reader = chance.choice(ready)
        assert reader.try_grow_to(max(reader.size, CHUNK) + CHUNK)
        if reader.size == arriving[reader]:
            arrived.append(reader.set(arriving.pop(reader)))
        assert region.used == sum(each.size for each in [*arriving, *arrived])
        assert region.used < (limit + LARGEST) * CHUNK
        assert region.held_by(reader.holder) < (limit / 2 + LARGEST) * CHUNK
        at_server = sum(
            each.size for each in [*arriving, *arrived] if each.account.server == reader.account.server
        )
        assert at_server < (limit * 7 / 8 + LARGEST) * CHUNK
    for each in arrived:
        each.release()
    assert memory.unreserved == memory.limit


def test_a_reservation_lasts_until_its_last_user_releases_it():
    account = Account(memory := Memory(), "s", ANONYMOUS)
    with account.request().set(CHUNK + 1) as room:
        assert room.hold() is room
    assert memory.requests.used == CHUNK + 1
    room.release()
    assert memory.requests.used == 0


TEXT = st.lists(st.sampled_from([b"\n", b"\r", b"\r\n", b"x", b"\n" * 20, b"x" * 40_000])).map(b"".join)


@given(TEXT)
def test_the_pieces_of_a_chunk_are_small_and_make_up_the_chunk(chunk):
    cut = [piece for piece, _ in pieces(chunk)]
    assert b"".join(cut) == chunk
    assert all(len(piece) <= CHUNK and piece.count(b"\n") <= 16 for piece in cut)


@given(TEXT, TEXT, TEXT)
def test_skipping_a_chunk_loses_only_the_lines_that_end_in_it(before, chunk, after):
    skipping, reading = LineReader(50_000), LineReader(50_000)
    assert skipping.feed(before) == reading.feed(before)
    skipping.skip(chunk)
    reading.feed(chunk)
    assert skipping.feed(after + b"\n") == reading.feed(after + b"\n")
