"""The wiring: listeners, routes, stored state and logs, around one *server* for each that is configured."""
