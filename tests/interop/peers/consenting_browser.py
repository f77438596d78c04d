"""A `$BROWSER` for an issuer that consents to everything: it only follows redirects."""

import sys
import urllib.request

urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1], timeout=60).read()
