"""The plainest durable loop on each store: lease 500 rows, decode them, delete them."""
