"""Where snapshots, results and history are read from and written to."""
