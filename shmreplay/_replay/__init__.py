"""`ReplayBuffer`: independent rows, read by copy, by age, or in place."""
