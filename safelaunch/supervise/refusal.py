"""The error for a job that is never started."""


class Refused(Exception):
    """This error refuses a command, with one line for the user and the exit status that goes with it."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
