"""What a broker's consumer writes to the store."""
