"""A client of the daemon that makes each annotated pod a run, and each run an EgressRun object."""
