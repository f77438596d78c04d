"""Bare clients of each era, for saying exactly what goes on the wire."""
