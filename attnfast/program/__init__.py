"""A Program, its passes and its bytecode. Nothing here imports torch, sympy or Dynamo."""
