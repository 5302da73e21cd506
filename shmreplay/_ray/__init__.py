"""`shmreplay.ray`. Ray does all placement, transport and restarting."""
