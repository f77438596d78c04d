"""Cutting a stream of bytes into messages."""

from bridge.protocol.framing import Event, EventReader, LineReader, Oversized


def test_a_line_over_a_small_limit_keeps_its_whole_head_however_it_arrives():
    line, reader = b'{"jsonrpc":"2.0","id":1,"result":{}}', LineReader(10)
    assert [each for byte in line + b"\n" for each in reader.feed(bytes([byte]))] == [Oversized(line, line)]


def test_a_new_limit_applies_at_once_but_restores_no_line_that_was_cut():
    reader = LineReader(300)
    assert reader.feed(b"a" * 400) == []
    reader.limit = 1000
    cut, whole = reader.feed(b"b\n" + b"c" * 400 + b"\n")
    assert (cut.head, cut.tail[-2:], whole) == (b"a" * 256, b"ab", b"c" * 400)


def test_a_new_limit_applies_to_events_and_to_the_streams_next_connection():
    reader = EventReader(1)
    reader.limit = 2
    for each in reader, reader.resumed():
        assert each.feed(b"data: ab\n\n") == [Event(b"message", b"ab")]
