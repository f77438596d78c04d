"""Replicas, which share a secret and nothing else.

A token that refers to live state names its *owner*, and a request that brings it to another replica is
*forwarded* there, in one *hop*. A legacy session has a *home* in the same way. What no token names is
kept in the *directory*, as a *claim* that expires unless its holder renews it.
"""
