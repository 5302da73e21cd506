"""`TrajectoryBuffer`: episodes, written as chains of linked rows and read as windows over them."""
