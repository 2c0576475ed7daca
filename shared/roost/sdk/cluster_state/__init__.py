"""What Ray's libraries need of a cluster beyond the public API. `ray_compat` gives it its names.

- `kv` is the key-value store.
- `actors` looks up actors by id, and follows their states.
- `nodes` lists node types and drains.
- `session_folder` is where libraries keep their logs and staged files.
"""
