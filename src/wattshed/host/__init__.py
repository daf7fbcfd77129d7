"""What Linux offers, made safe to use: durable files, Unix sockets and process trees."""
