"""This client of the daemon makes each annotated pod a run, and each run an EgressRun object."""
