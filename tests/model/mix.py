"""What one run is made of: which clients and servers take part, and how often things go wrong."""

from dataclasses import dataclass, replace

_CALLERS = ("ann", "bob", "cyd", "")  # The last is anonymous.
_PROFILES = ({"elicitation": {}, "sampling": {}}, {"elicitation": {}}, {})


@dataclass(frozen=True)
class Mix:
    callers: tuple
    profiles: tuple
    legacy_clients: float  # the chance that a client is legacy
    modern_servers: float  # the chance that a side is modern
    modes: tuple
    turns: float  # the chance that a side has `lease = "turn"`
    rolls_out: bool
    mishaps: float  # the chance that a start or a call goes wrong
    fickleness: float  # the chance that a client does not simply wait for a response
    pace: float


@dataclass(frozen=True)
class Timeouts:
    queue: float
    call: float
    answer: float
    idle: float


def draw(seed, rng):
    """Return a mix and timeouts. The seed's last digit chooses a focus, to reach what chance seldom does."""
    mix = Mix(
        callers=tuple(rng.sample(_CALLERS, rng.randint(1, 3))),
        profiles=(_PROFILES[0], *_PROFILES[: rng.randint(1, 3)]),
        legacy_clients=rng.choice([0.15, 0.3, 0.6]),
        modern_servers=rng.choice([0, 0.5, 0.5, 1]),
        modes=("pooled", "pooled", "sticky", "single"),
        turns=0.3,
        rolls_out=rng.random() < 0.7,
        mishaps=rng.choice([0, 0.03, 0.15]),
        fickleness=rng.choice([0.1, 0.2, 0.5]),
        pace=rng.choice([0.1, 1, 1, 4]),
    )
    timeouts = Timeouts(
        queue=rng.choice([0.5, 0.5, 1, 2.5, 2.5, 11]),
        call=rng.choice([12, 30]),
        answer=rng.choice([4, 15, 90]),
        idle=rng.choice([3, 40]),
    )
    parking = replace(mix, legacy_clients=0, modern_servers=0, rolls_out=False)
    match seed % 10:
        case 0 | 3:  # Only modern clients and legacy servers, so that every call may lease and park.
            return replace(parking, turns=0), timeouts
        case 6 | 7:  # Many calls of one caller take turns on few sessions.
            crowd = replace(parking, callers=mix.callers[:1], profiles=_PROFILES[:1], legacy_clients=0.15)
            return replace(crowd, turns=1, pace=min(mix.pace, 1)), timeouts
        case 9:  # Calls stay parked in a full pool for long enough to be reclaimed.
            return replace(parking, callers=_CALLERS, modes=("pooled",), turns=0.1), replace(
                timeouts, answer=90
            )
        case 1:  # The bridge itself retries rounds, while their servers fail or are rolled out.
            return replace(mix, legacy_clients=0.8, modern_servers=1, rolls_out=True, mishaps=0.15), timeouts
    return mix, timeouts
