"""What carries adoption into other processes. Python imports it while it starts, so it must stay light."""
