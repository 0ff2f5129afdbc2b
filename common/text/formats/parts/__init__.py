"""What the formats are built from: their base classes, readers, grammar rules and rewrites."""
