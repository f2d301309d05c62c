"""Run a study: its output directory, and the stages that write to it by executing notebooks."""
