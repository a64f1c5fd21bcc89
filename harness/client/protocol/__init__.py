"""What a request and a response hold, for each kind of server."""
