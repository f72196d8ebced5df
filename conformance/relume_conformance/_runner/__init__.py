"""Plans a run, has a worker process carry out each task, and reports the results."""
