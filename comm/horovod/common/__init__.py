"""What the frameworks share, under the names that Horovod gives it."""
