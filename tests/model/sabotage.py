"""Ways to break one rule of the bridge, which the model must notice."""

from bridge.upstream.pool.lease import LeaseTable


class _Forgetful(dict):
    def __setitem__(self, key, value):
        pass


def _fix(monkeypatch, attribute, value):
    """Every session's `Leases` has this value, whatever the bridge assigns."""
    assert hasattr(LeaseTable(), attribute)
    monkeypatch.setattr(LeaseTable, attribute, property(lambda _: value, lambda *_: None), raising=False)


def share_leased_sessions(monkeypatch):
    _fix(monkeypatch, "asking", 0)


def forget_cancelled_calls(monkeypatch):
    _fix(monkeypatch, "cancelled", _Forgetful())


def guess_owners(monkeypatch):
    def oldest(leases, params, carrier):
        return next((lease for lease in leases if lease.may_ask and lease.running), None)

    monkeypatch.setattr(LeaseTable, "owner", oldest)
