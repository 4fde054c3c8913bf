"""What stands between a socket and the service: connections, keys, origins and logs."""
