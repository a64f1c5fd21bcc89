"""What a schedule is played against: the bundled engine, an endpoint or the simulator."""
