"""How the processes of a job exchange messages, and fail together."""
