"""Runs Programs. `executables.compile_program` gives a backend's `Executable` for one."""
