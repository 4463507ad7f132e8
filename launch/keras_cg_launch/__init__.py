"""The command-line launchers: flags in, one call to a trainer."""
