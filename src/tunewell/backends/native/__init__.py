"""What the compiled languages share: reading a source, checking a call, and finding or building a binary."""
