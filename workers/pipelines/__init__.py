"""Bounded-generation pipelines: a whole request as one static DAG. Internal."""
