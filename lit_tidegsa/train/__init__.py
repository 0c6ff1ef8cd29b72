"""Training one run, and recording it. Importing this package does not import Lightning."""
