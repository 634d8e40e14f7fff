"""The packaged YAML configs. A command selects one by name, as in ``--config pets``."""
