"""Checks that the service's dynamic user can keep a sign-in which root makes."""

import shlex
import sys
import tempfile
from pathlib import Path

from tests.support.puppet.sockets import HttpPuppet
from tests.support.sign_in.issuer import Guard, StrictIssuer
from tests.vm.client import call, request
from tests.vm.machine import ROOT, UNIT, say, sh
from tests.vm.service import COMMAND, CONFIG, good_file, running


def check_sign_in():
    running()
    home = Path(tempfile.mkdtemp())
    issuer, server = StrictIssuer(HttpPuppet(home, {})), HttpPuppet(home, {})
    guard = Guard(server, issuer)
    CONFIG.write_text(f'{good_file()}\n[servers.wiki]\nurl = "{server.url}"\nsign_in = "shared"\n')
    sh(f"systemctl reload {UNIT}")
    assert request("run", server="wiki")["error"]["message"].endswith("run: mcp-bridge login --server wiki")
    assert "Only root" in call("shell", command=f"{COMMAND} logout --server wiki 2>&1; true")
    browser = shlex.quote(f"{sys.executable} {ROOT}/tests/interop/peers/consenting_browser.py %s")
    say(sh(f"BROWSER={browser} {COMMAND} login --server wiki </dev/null"))
    for change in f"{COMMAND} upgrade", f"systemctl restart {UNIT}":
        sh(change)
        issuer.expire()
        assert call("run", "wiki")
    assert (guard.users_of("run"), len(issuer.refreshes)) == (["ada"] * 2, 2)
    assert "revoked" in sh(f"{COMMAND} logout --server wiki")
