"""What the other packages share. It depends only on `protocol`.

interface.py    `Call`, `Peer`, `Upstream` and `Middleware`: where fronts and upstreams meet
errors.py       `BridgeError` for clients, and `ConfigError` for the operator
settings.py     the types and defaults of the settings
tokens.py       how tokens are sealed and opened
limits.py       every fixed bound, and the budgets that share a count among callers
memory.py       the bound on the memory for messages, and the back-pressure that keeps it
cache.py        `BoundedDict` and `ExpiringCache`
concurrency.py  `Wakeup`, `WaitGroup`, `CoarseTimers`, `SingleFlight` and `Backoff`
taps.py         where every message is shown to `tap` and `demo`
net.py          addresses, and non-blocking descriptors
fetch.py        small JSON documents over HTTP
state_dir.py    secrets and other files that outlast the process

A *side* is one of the two sets of settings that a server has during a rollout: "current" or "next".
"""
