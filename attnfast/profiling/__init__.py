"""Where decoding time goes as sentences grow: what `attnfast profile` runs. Not a public API."""
