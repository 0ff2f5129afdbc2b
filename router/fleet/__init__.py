"""The links to the workers, and what happens when one breaks."""
