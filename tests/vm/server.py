"""The probe: a legacy stdio server whose tools report on the sandbox that it runs in."""

import itertools
import json
import os
import queue
import subprocess
import sys
import threading
import time

FORM = {"type": "object", "properties": {"word": {"type": "string"}}}
lock, answers, numbers = threading.Lock(), {}, itertools.count()


def send(**message):
    with lock:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def pid(delay=0):
    time.sleep(delay)
    return os.getpid()


def ask():
    """Return the word that the user gives."""
    number = next(numbers)
    answers[number] = queue.Queue()
    send(id=number, method="elicitation/create", params={"message": "A word?", "requestedSchema": FORM})
    return answers[number].get().get("result", {}).get("content", {}).get("word")


def shell(command):
    done = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return (done.stdout + done.stderr).strip()


def detach():
    """Leave a process behind that only systemd can find, and that ignores SIGTERM."""
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(["setsid", "sh", "-c", "trap '' TERM; exec sleep 900"], **quiet).pid


def hog(megabytes):
    return len([b"x" * 2**20 for _ in range(megabytes)])


TOOLS = {tool.__name__: tool for tool in (pid, ask, shell, detach, hog)}


def call(number, params):
    text = str(TOOLS[params["name"]](**params.get("arguments", {})))
    send(id=number, result={"content": [{"type": "text", "text": text}]})


def main():
    for line in sys.stdin:
        match json.loads(line):
            case {"id": number, "method": "initialize"}:
                about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "probe", "version": "1"}}
                send(id=number, result={"protocolVersion": "2025-11-25", **about})
            case {"id": number, "method": "tools/list"}:
                tools = [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]
                send(id=number, result={"tools": tools})
            case {"id": number, "method": "tools/call", "params": params}:
                threading.Thread(target=call, args=(number, params), daemon=True).start()
            case {"id": number, "method": "ping"}:
                send(id=number, result={})
            case {"id": number, "method": _}:
                send(id=number, error={"code": -32601, "message": "Method not found"})
            case {"id": number} as answer:
                answers[number].put(answer)


if __name__ == "__main__":
    main()
