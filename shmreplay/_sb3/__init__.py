"""What stands behind `shmreplay.sb3`.

Stable-Baselines3 keeps arrays of `[buffer_size, n_envs, ...]`, and a *position* indexes their first
axis. `RowBacking` and `EpisodeBacking` each give a shared buffer that face.
"""
