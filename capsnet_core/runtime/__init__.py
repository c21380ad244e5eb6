"""What any training command needs: a device, downloads, durable files and a command line. Not public."""


class SetupError(ValueError):
    """An option, file or download that the user has to fix."""
