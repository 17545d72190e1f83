"""The loop that joins the scheduler, the runner and the requests, and that survives any failed step."""
