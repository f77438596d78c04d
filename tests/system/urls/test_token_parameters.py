"""`oauth.params`, for an issuer that wants more than the standard parameters."""


async def test_params_go_with_the_token_request(site, issuer):
    params = {"audience": "https://api.example/a b&c", "resource": "urn:api"}
    oauth = {"token_url": f"{issuer.url}/token", "client_id": "id", "client_secret": "hush", "params": params}
    it = site.add("a", {"oauth": oauth}, over="http")
    assert (await site.start().client("a").call()).report
    [grant] = issuer.grants
    assert grant.pop("authorization").startswith("Basic ")
    assert grant == params | {"grant_type": "client_credentials"}
    assert {request.headers["authorization"] for request in it.http.requests} == {"Bearer granted-1"}
