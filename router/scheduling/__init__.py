"""Places requests on workers, and orders and prices them.

It has no sockets and no clock, so the simulator drives these very classes.
"""
