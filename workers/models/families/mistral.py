"""Mistral. As in any family, a sliding window is refused unless it covers `max_context`."""

from volery.workers.models.family import Family


class Mistral(Family):
    model_type, name = "mistral", "Mistral"
