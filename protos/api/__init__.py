"""A request, its parameters, its outputs and its errors, whichever interface it uses. Internal."""
