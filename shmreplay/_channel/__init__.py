"""`InferenceChannel`. Its protocol is in csrc/channel/channel.h."""
