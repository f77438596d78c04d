"""HTTP/1.1. Nothing here knows of eras or sessions."""
