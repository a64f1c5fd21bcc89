"""`cbench plan`: the cheapest deployment that meets the SLO."""
