"""Cutting a stream of bytes into messages."""

from bridge.protocol.framing import LineReader, Oversized


def test_a_line_over_a_small_limit_keeps_its_whole_head_however_it_arrives():
    line, reader = b'{"jsonrpc":"2.0","id":1,"result":{}}', LineReader(10)
    assert [each for byte in line + b"\n" for each in reader.feed(bytes([byte]))] == [Oversized(line, line)]
