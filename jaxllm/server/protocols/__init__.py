"""One module for each protocol. It reads a request's fields, and writes the reply's JSON."""
