"""`volery simulate`: the real schedulers on a cluster of discrete events."""
