"""Plans, claims, launches and audits a model load."""
