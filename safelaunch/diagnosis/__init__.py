"""Why a job failed, from its records or from its output alone, and what to do about it."""
