"""What a step costs: the cost terms, the roofline, profiles, fitting and error bands."""
