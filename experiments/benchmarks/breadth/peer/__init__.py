"""The usual peers. Each kind of work imports only the library that it needs."""
