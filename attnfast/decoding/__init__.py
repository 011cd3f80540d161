"""What surrounds attention in a decoder's loop: small products, cells, int8 and beam search."""
