"""Which config to take untried: the nearest problem's, or a learned selector's."""

LARGEST_SELECTOR = 64 << 20  # In bytes. It is here so that a bundle's reader need not import the rest.
