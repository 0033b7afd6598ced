"""One function per operation: its checks, its choice of backend and its registration."""
