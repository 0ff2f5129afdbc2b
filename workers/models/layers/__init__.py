"""The parts that every family's decoder is made of."""
