"""A kernel as it was declared, and for one call: its valid configs, and whether each may be trusted."""
