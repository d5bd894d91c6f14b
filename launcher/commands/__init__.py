"""The commands, by what they are for. `launcher.cli` imports a module only when its command is run."""
