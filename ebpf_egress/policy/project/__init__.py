"""Works out a first contract from a project's lock files, its clients' settings and its git remote."""
