"""The front for legacy clients."""
