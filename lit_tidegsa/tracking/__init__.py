"""The MLflow store, and how a run's metrics get into it."""
