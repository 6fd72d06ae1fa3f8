"""What every part of the agent stands on: the process as a worker, and plain facts about models, batches and memory."""
