"""The base class of subcommands."""


class Command:
    """A dataclass whose fields are options. `run` imports its dependencies lazily, so that --help is fast."""

    def run(self, explicit_options: frozenset[str]) -> None:
        """Run the command. `explicit_options` names the options on the command line, even those set to a default."""
        raise NotImplementedError
