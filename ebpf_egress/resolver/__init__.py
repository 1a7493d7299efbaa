"""The pinned resolver: it answers a run only for names in its reach."""
