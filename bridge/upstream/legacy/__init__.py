"""Upstream sessions with legacy servers."""
