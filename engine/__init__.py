"""A continuous-batching inference engine. Its Python names are private; `cbench serve` is its interface."""
