"""The recall tasks as evaluations: in ids for a model that was trained on one, and in sentences for a model of text."""

from lit_tidegsa.evaluate.recall.measurement import TASKS, measure

__all__ = ["TASKS", "measure"]
