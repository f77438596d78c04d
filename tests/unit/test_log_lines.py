"""The log's lines of JSON."""

import json

import pytest

from bridge.telemetry.logs import _as_json


@pytest.mark.parametrize("text", ["plain", "a\nb\x1b[2J\x7f", "café \x9b\u2028\x7f", "\ud800"])
def test_any_text_is_kept_whole_in_one_line_of_printable_ascii(text):
    line = _as_json(None, "info", {"event": "stderr", "text": text})
    assert line.isascii()
    assert line.isprintable()
    assert json.loads(line)["text"] == text
    assert json.loads(line)["timestamp"].endswith("Z")
