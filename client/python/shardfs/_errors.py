"""The exceptions of the package."""


class ShardfsError(OSError):
    """The mount refused something. The message is the mount's own."""


class JobFailed(ShardfsError):
    """The job failed. The message is its `error` file."""
