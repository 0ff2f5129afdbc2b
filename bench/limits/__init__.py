"""`volery bench overload --only limits`: the worst input for each limit, and one just past it."""
