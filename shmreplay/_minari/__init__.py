"""What stands behind `shmreplay.minari`."""
