"""Forget a sign-in, and revoke its tokens if the issuer allows that."""

import argparse

from bridge.cli.sign_in import targets
from bridge.oauth.steps import SignInStep


def describe(parser: argparse.ArgumentParser) -> None:
    targets.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    return targets.run(arguments, lambda take: take(SignInStep("logout")))
