"""Pipeline files, their requests and their catalogues, as router and workers see them. Internal."""
