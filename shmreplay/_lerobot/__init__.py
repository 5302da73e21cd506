"""What stands behind `shmreplay.lerobot`.

`saving` reads the episodes, `features` names their fields as LeRobot does, `files` writes the
tables and videos, and `metadata` the rest.
"""

import importlib.util

for _module in "av", "PIL", "pyarrow":
    if not importlib.util.find_spec(_module):
        raise ModuleNotFoundError(
            f"shmreplay.lerobot needs {_module}: pip install 'shmreplay[lerobot]'", name=_module
        )
