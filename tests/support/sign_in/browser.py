"""A `$BROWSER` that consents as `$USER_IN_BROWSER`, and adds what it saw to the file `$BROWSER_JOURNAL`."""

import json
import os
import sys
import time
import urllib.request
from pathlib import Path

journal = Path(os.environ["BROWSER_JOURNAL"])
print("browsers are chatty", flush=True)
with journal.open("a") as file:
    print(json.dumps({"url": sys.argv[1], "env": dict(os.environ)}), file=file, flush=True)
    for _ in range(3000):
        if not journal.with_name("away").exists():
            break
        time.sleep(0.02)
    request = urllib.request.Request(sys.argv[1], headers={"user": os.environ.get("USER_IN_BROWSER", "ada")})
    try:
        page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60).read()
    except OSError as cause:  # to fail would have Python try the machine's real browsers
        page = str(cause).encode()
    print(json.dumps({"page": page.decode()}), file=file)
