"""The `mpcore` command. Each subcommand makes a report of plain values, and prints it as JSON or as tables."""

from mpcore.cli.entry import main as main
