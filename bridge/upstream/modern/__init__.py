"""Upstream sessions with modern servers."""
