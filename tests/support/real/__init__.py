"""Real processes and sockets: the command itself, and the programs and services around it."""
