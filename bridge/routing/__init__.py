"""From a server's name to the generation that takes a call."""
