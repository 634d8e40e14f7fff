"""An evaluation of a dataset, from its validation to its finished run. It needs no Trainer."""
