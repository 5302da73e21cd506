"""What stands behind `shmreplay.sb3`.

Stable-Baselines3 keeps arrays of `[buffer_size, n_envs, ...]`, and a *position* indexes their first
axis. `Rows` and `Episodes` each give a shared buffer that face.
"""
