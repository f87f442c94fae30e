"""One search, from its first trial to the published decision."""
