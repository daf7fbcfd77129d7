"""The way in for programs: the socket client, and the reading of logs."""
