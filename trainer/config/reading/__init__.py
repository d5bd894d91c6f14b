"""From a YAML file and `--set` flags to checked settings, with each problem at its line."""
