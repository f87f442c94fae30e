"""Every Python process that a test starts runs this, since conftest.py puts this folder on PYTHONPATH."""

import fake_clock

fake_clock.install()
