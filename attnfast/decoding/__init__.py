"""`generate`: beam search and sampling for any decoder."""
