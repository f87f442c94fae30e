"""Finds a config for a call in the databases, or says that a search is needed. It never times."""
