"""Who may come in: from which hosts and pages, as which caller, and to which server."""
