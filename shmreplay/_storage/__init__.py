"""Checkpoints, logs, plain datasets and the config file. docs/formats.md describes the files."""
