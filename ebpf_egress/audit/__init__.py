"""The audit log, its queries, reconciliation and notifications."""
