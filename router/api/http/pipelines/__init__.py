"""The routes that pipelines answer: embeddings, scores, classes, and any pipeline by name."""
