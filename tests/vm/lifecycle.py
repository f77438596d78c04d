"""Checks of starting, reloading, restarting and stopping. upgrades.py repeats some on an upgraded service."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from tests.vm.client import PORT, answer, call, fetch, outcome, park, request, text_of, traffic
from tests.vm.machine import (
    PATIENCE,
    UNIT,
    block,
    drop_in,
    eventually,
    journal,
    living,
    main_pid,
    members,
    say,
    sh,
    show,
    stop_everything,
)
from tests.vm.service import CONFIG, MISTAKE, REPLICAS, good_file, probe, replicas, running


def check_socket_activation():
    running()
    sh(f"systemctl stop {UNIT}")
    assert show("ActiveState") == "inactive"
    assert call("pid")


def check_reload():
    running()
    began, before = time.time(), (main_pid(), call("pid", "second"))
    CONFIG.write_text(good_file() + MISTAKE)
    say(sh(f"systemctl reload {UNIT}", status=1))
    assert "comand" in journal(began, "-p err")
    assert "refused" in show("StatusText")
    assert show("ActiveState") == "active"

    CONFIG.write_text(good_file() + probe("third"))
    began = time.time()
    sh(f"systemctl reload {UNIT}")
    assert call("pid", "third")
    CONFIG.write_text(good_file())
    sh(f"systemctl reload {UNIT}")
    assert (main_pid(), call("pid", "second")) == before
    assert not (errors := journal(began, "-p err")), errors


def check_restart():
    """No call fails, though an abandoned form holds the old process for all of `drain_timeout`."""
    running()
    answered, abandoned = park(), park()
    with ThreadPoolExecutor() as pool, traffic() as outcomes:
        restarted = pool.submit(sh, f"systemctl restart {UNIT}")
        eventually(lambda: "Draining" in show("StatusText"))
        assert fetch(PORT, "/readyz")[0] == 503
        assert text_of(answer(answered)) == "yes"
        restarted.result()
    assert outcomes == {"ok"}
    assert "interrupted" in str(answer(abandoned)["error"])


def check_bad_file_at_start():
    running()
    began = time.time()
    CONFIG.write_text(good_file() + MISTAKE)
    sh(f"systemctl restart {UNIT}", status=1)
    assert (show("ActiveState"), show("ExecMainStatus")) == ("failed", "2")
    assert "comand" in journal(began, "-p err")

    began = time.time()
    reply = request("pid")
    say(f"after {time.time() - began:.1f} s:", reply)
    assert reply["status"] == 503 and "start_failed" in str(reply)
    eventually(lambda: show("ActiveState") == "failed")
    time.sleep(5)
    assert journal(began).count("Starting ") == 1

    CONFIG.write_text(good_file())
    assert call("pid")


def check_start_limit():
    """Clients that keep coming to a bad file use up the start limit, which closes the socket."""
    running()
    stop_everything()
    CONFIG.write_text(good_file() + MISTAKE)
    # A slow machine cannot start five times in the default 10 s.
    with drop_in(f"{UNIT}.service", f"[Unit]\nStartLimitIntervalSec={PATIENCE}\nStartLimitBurst=2\n"):
        sh(f"systemctl start {UNIT}.socket")
        for _ in range(2):
            assert outcome() == 503
            eventually(lambda: show("ActiveState") == "failed")
        assert [outcome(), outcome()] == ["ConnectionResetError", "ConnectionRefusedError"]
        assert show("Result", f"{UNIT}.socket") == "service-start-limit-hit"

        CONFIG.write_text(good_file())
        sh(block("systemd.md", "reset-failed"))
        assert call("pid")


def comes_back_after(number, noticed_within):
    """Send the main process a signal. systemd must end all of the service, and start it again."""
    call("detach")
    began, main, old = time.time(), main_pid(), members()
    os.kill(main, number)
    eventually(lambda: main_pid() != main, noticed_within)
    say(f"noticed after {time.time() - began:.1f} s")
    eventually(lambda: show("ActiveState") == "active")
    assert call("pid")
    assert not living(*old)
    return journal(began)


def check_crash():
    running()
    assert "status=9/KILL" in comes_back_after(signal.SIGKILL, noticed_within=5)


def check_watchdog():
    running()
    assert "Watchdog timeout" in comes_back_after(signal.SIGSTOP, noticed_within=60)


def check_stop():
    running()
    detached, old = int(call("detach")), members()
    assert detached in old
    sh(f"systemctl stop {UNIT}")
    assert not living(*old) and not members()
    assert show("Result") == "success"
    say(len(old), "processes before, and none after")


def check_another_address():
    running()
    with drop_in(f"{UNIT}.socket", "[Socket]\nListenStream=\nListenStream=127.0.0.1:8755\n"):
        before = main_pid()
        sh(f"systemctl restart {UNIT}.socket")
        assert call("pid", port=8755)
        assert main_pid() != before
        assert outcome() == "ConnectionRefusedError"


def check_replicas():
    first, second, _ = REPLICAS
    with replicas():
        for port in REPLICAS:
            assert call("shell", port=port, command=f"touch ~/{port} && echo written") == "written"
        assert text_of(answer(park(first), second)) == "yes"
        sh(f"systemctl reload {UNIT}@{first}")
        CONFIG.write_text(CONFIG.read_text() + MISTAKE)
        sh(f"systemctl reload {UNIT}@{first}", status=1)
