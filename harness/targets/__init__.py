"""What a schedule is run against: the bundled engine, an endpoint or the simulator."""
