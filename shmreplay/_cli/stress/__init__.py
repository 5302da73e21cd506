"""A stress test: workers that check what they read, and a supervisor that kills and stops them."""
