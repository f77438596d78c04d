"""Targets for the tap, the mirror, groups, and what one process leaves for another."""

import json
import re
from contextlib import suppress
from pathlib import Path
from unittest import mock

import msgspec
import structlog
import trio

from bridge.cli.control.tap_lines import TapLines
from bridge.config.validate_groups import check_name, members_of
from bridge.core.errors import ConfigError
from bridge.core.interface import Outcome
from bridge.core.json_lines import Disconnected, JsonLines
from bridge.core.settings import MEMBER_SEPARATOR, ServerSettings
from bridge.core.taps import SeenMessage, Wire
from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.raw_json import as_object, raw, value_of
from bridge.protocol.revisions import LEGACY, NEWEST_MODERN
from bridge.routing.group.addressing import matches
from bridge.routing.mirror.differences import differences
from bridge.routing.trial.file import EvidenceFile
from bridge.routing.trial.trial import Trial
from bridge.telemetry.evidence import Evidence, Mirrored, Rollback
from bridge.telemetry.masking import Masker
from bridge.telemetry.rollout_metrics import rollout_metrics
from bridge.upgrade import formats
from tests.fuzz.targets import finish, scratch, stretched, target, texts_in

_SECRET = 'Zq7"é/Xy9'
_TAPPED = (
    '{"id":1,"method":"a","params":{"_meta":{},"password":{"a":[1]},"pwd":1,"b":["--token","c"],"d":"e@"}}',
    r'[{"id":"a","result":{"a":"{\"api_key\": \"b\"}\nCookie: a=b","b":"Bearer abcdefghi token=@"}},1]',
    '{"error":{"message":"https://a:b@c eyJa.b sk-0123456789abcdefg [\'--secret\', \'a\'] sealed-a"},"id":2}',
    '{"token":{"type":"string"},"a":[{"name":"secret","value":"-----BEGIN PRIVATE KEY----- a"}]}',
)


def _is_json(text):
    with suppress(msgspec.DecodeError, RecursionError):
        return bool(msgspec.json.decode(text, type=msgspec.Raw))
    return False


@target(*_TAPPED)
def masking(data):
    """JSON stays JSON, and a known secret never shows. Each `@"` of the input stands for the secret."""
    (masker := Masker()).learn([_SECRET], ["sealed-"])
    text = stretched(data).decode(errors="replace").replace('@"', json.dumps(_SECRET)[1:])
    masked = masker.mask(text, is_cut=False)
    assert _is_json(masked) or not _is_json(text), masked
    for each in masked, masker.mask(text, is_cut=True):
        each.encode()
        assert json.dumps(_SECRET)[1:-1] not in each


@target(*_TAPPED)
def tap_lines(data):
    """Whatever passed is shown on one printable line, and with `--json` on one line of JSON."""
    text, lines = stretched(data).decode(errors="replace"), TapLines()
    for is_cut in False, True:
        for record in lines.records(SeenMessage(0, Wire("client", "a"), is_cut, text, len(data), is_cut)):
            assert record.as_text(100).isprintable()
            assert (line := record.as_json()).isascii() and line.isprintable() and _is_json(line)


@target(
    '{"content":[{"type":"text","text":"{\\"a\\":[1,true]}"}],"structuredContent":{"a":1.0},"isError":null}\n'
    '{"content":[{"type":"text","text":"{\\"a\\":[2]}"},{"type":"audio"}],"_meta":{"a.b":1},"ttlMs":1}\n'
    "content[0].text.a[*]",
    '{"contents":[{"uri":"a","text":"b"}]}\n{"messages":[{"content":{"type":"resource_link","uri":"a"}}]}\n*.0',
)
def mirror(data):
    """Lines: two results, and a path to ignore. Any two compare, and none differs from itself."""
    *texts, ignored = texts_in(stretched(data), 3)
    revisions = [*LEGACY.values(), NEWEST_MODERN]
    one, other = (
        Outcome(
            Reply(as_object(text.encode()) or {}),
            ServerDescription(revisions[len(text) % len(revisions)], raw({}), {}, {}),
        )
        for text in texts
    )
    with mock.patch.object(trio.lowlevel, "checkpoint", lambda: _returning(None)):
        for method in "tools/call", "resources/read", "prompts/get":
            paths = finish(differences(method, one, other, [ignored]))
            assert all(path.isprintable() for path in paths)
            assert bool(paths) == bool(finish(differences(method, other, one, [ignored])))
            assert finish(differences(method, one, one, [])) == []


async def _returning(value):
    return value


@target("file:///{a}/b{?c,d}\nx/y", "{a}{b}.{\n", "a\nb")
def uri_templates(data):
    """Lines: a template, and a value. A template matches whatever it expands to."""
    template, value = texts_in(data, 2)
    assert matches(template, re.sub(r"\{[^{}]*\}", lambda _: value, template))
    assert not matches(template, value) or value.startswith(template.partition("{")[0])


@target("a b_ b.c\n* a", "a a_ a__b\na a__b")
def group_names(data):
    """Lines: servers, and a group's list. In a group that is accepted, a tool's name has one owner."""
    names, listed = (line.split(" ") for line in texts_in(data, 2))
    with suppress(ConfigError):
        for name in names:
            check_name(name)
        members = members_of(listed, [ServerSettings(name=name) for name in dict.fromkeys(names)])
        prefixes = [name + MEMBER_SEPARATOR for name in members]
        assert all(sum(f"{own}_a".startswith(each) for each in prefixes) == 1 for own in prefixes)


def _some_evidence():
    evidence = Evidence(1, taken={"next": 1}, mirror={"a": Mirrored(1, paths=["b"], last_same=1)})
    evidence.tool("a")[1].next.count_call(True, 0.5, 1)
    evidence.rollback = Rollback("a", "b", 1)
    return msgspec.json.encode(evidence).decode()


@target(_some_evidence(), '{"since":1,"unknown":1}')
def rollout_file(data):
    """A damaged file is left alone. One that is accepted can be counted on from, added up and shown."""
    (path := Path(scratch().name, "rollout.json")).write_bytes(stretched(data))
    with mock.patch.object(structlog, "get_logger", lambda: structlog.wrap_logger(structlog.ReturnLogger())):
        trial = Trial("a", EvidenceFile(path, None))
    for side in "current", "next":
        trial.count_call(side, "a", "ok", 1e6)
    trial.add(trial.take())
    assert list(rollout_metrics({"a": trial.evidence}))
    assert value_of(msgspec.json.encode(trial.evidence.whole.excess_errors)) is not None


_COUNTS = '{"usage":{},"ended":{},"metrics":[[["a","b",[["c","d"]]],1]],"losses":{"a":{"YQ==":"retired"}},'
_COUNTS += f'"settings":{{}},"evidence":{{"a":{_some_evidence()}}}}}'


@target(
    '{"version":1,"main":[{"descriptor":3,"inherited":true}],"admin":[],"control":null,"usage_lock":4,'
    '"links":{"YQ==":5},"secrets":["YQ=="],"findings":{"a":{}},'
    '"fixed":{"listen":["a"],"admin_listen":null,"control_socket":null,"state_dir":"a"}}',
    f'{{"predecessors":[],"ancestors":["YQ=="],"counts":{_COUNTS}}}',
    '{"secrets":[],"upgrade_timeout":1,"servers":{"a":{"identities":[],"percent":5}},"groups":{"g":["a"]}}',
    '{"pid":1,"release":"a","refusal":"b"}',
)
def handover(data):
    """A line ends the connection, or is a message that can be passed on to the next process."""

    def receive(line, kind):
        chunks = iter([line + b"\n", b""])
        return finish(JsonLines(mock.Mock(receive_some=lambda: _returning(next(chunks)))).receive(kind))

    for kind in formats.HandoverOffer, formats.Progress, formats.Commit, formats.Update, formats.Notice:
        try:
            line = msgspec.json.encode(receive(stretched(data), kind))
        except Disconnected:
            continue
        assert msgspec.json.encode(receive(line, kind)) == line
