"""What one sublayer can do exactly, and the weights that make it do so."""
