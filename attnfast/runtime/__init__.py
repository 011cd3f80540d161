"""Runs Programs. Each backend compiles one into an `interpreter.Executable`."""
