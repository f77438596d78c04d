"""A strict issuer, puppets that it protects, and the user who signs in."""
