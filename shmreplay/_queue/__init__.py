"""Rows that are delivered once, in order. The protocol is in csrc/queue/."""
