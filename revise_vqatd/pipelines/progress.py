"""How a job tells its caller where it is."""


class Progress:
    """Ignores everything. The command line's subclass draws a bar."""

    def stage(self, name: str) -> None:
        """Work of unknown length has begun."""

    def advance(self, name: str, done: int, total: int, detail: str = "") -> None:
        """May be called from any thread."""

    def note(self, text: str) -> None:
        """Something that the user should still see when the bar has moved on."""
