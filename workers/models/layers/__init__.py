"""The parts that every family's network is made of."""
