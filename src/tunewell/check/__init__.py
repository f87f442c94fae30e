"""Whether a config is right: what it is compared with, on which data, and what it has passed."""
