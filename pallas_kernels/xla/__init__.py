"""What the XLA forms of several ops share."""
