"""The front for modern clients."""
