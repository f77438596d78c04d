"""The admin listener: the *status* of each server now, and the *report* of how it has been used."""
