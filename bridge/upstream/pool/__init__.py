"""Which upstream session a call runs on."""
