"""Models, oracles and clusters that the tests share."""
