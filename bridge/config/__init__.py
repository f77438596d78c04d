"""Settings from what an operator wrote: a file's text, then its variables, its types, and its sense."""
