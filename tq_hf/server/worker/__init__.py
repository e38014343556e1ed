"""The process that loads the model and answers jobs."""
