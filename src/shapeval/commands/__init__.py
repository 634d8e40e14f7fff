"""One module per subcommand, each with ``run_command(arguments) -> exit code``, and their shared code."""
