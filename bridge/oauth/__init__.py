"""The bridge as an OAuth client of protected servers, as the specification's authorization chapter has it.

account.py             `UserAccount`: one account's token for one server. Start here.
refresh.py             refreshes it, once for all who share it
login.py               signs an account in and out
authorization.py       the authorization-code flow, which makes a sign-in
client_credentials.py  the bridge's own token, for a server with `oauth`
discovery.py           finds a server's issuer, and that issuer's endpoints
registration.py        which client the bridge is to an issuer
messages.py            the requests to an issuer's endpoints; the only user of Authlib
fetcher.py             where metadata may send the bridge, and the requests that go there
challenge.py           `WWW-Authenticate`
records.py             what is stored
store.py               the files that hold it, and the locks that processes share
context.py             what the accounts of a process share
steps.py               what `login` and `logout` ask of an account, in this process or in a daemon
errors.py              why a sign-in or a token could not be had

An *issuer* is an authorization server. An *account* is whoever signs in: the user of `stdio`, one caller of
the daemon, or its operator for all callers. A *sign-in* is what an account has after that: tokens, and all
that is needed to refresh and revoke them.
"""
