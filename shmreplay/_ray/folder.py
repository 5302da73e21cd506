"""A folder of shards' checkpoints, which holds one save and never parts of two.

The nodes write their files into a draft folder within it. Renaming that commits the save. Its files
then move up, and those of any further shards go. Whoever next meets a committed folder finishes it.
"""

import contextlib
import re
import secrets
import shutil
from dataclasses import dataclass, field
from pathlib import Path

_DRAFT, _COMMITTED = ".draft-", ".committed-"
_STALE = "stale"  # a file in either, with the numbers of the shards whose files must go


def _file_name(shard: int) -> str:
    return f"shard-{shard:04}.h5"


@dataclass(frozen=True)
class Save:
    directory: Path
    shards: int
    token: str = field(default_factory=lambda: secrets.token_hex(6))

    def file(self, shard: int) -> str:
        return str(self.directory / f"{_DRAFT}{self.token}" / _file_name(shard))

    def commit(self, lost: list[int]) -> None:
        """Each node does this in turn, since they need not share the folder."""
        _finish(self.directory)
        draft = Path(self.file(0)).parent
        if draft.exists():
            # `load` deals files out in turn, so a lost shard's rows may be in several.
            old = _numbers(self.directory)
            stale = [n for n in old if n >= self.shards and n % self.shards not in lost]
            (draft / _STALE).write_text(" ".join(map(str, stale)))
            draft.rename(self.directory / f"{_COMMITTED}{self.token}")
            _finish(self.directory)
        for unfinished in self.directory.glob(f"{_DRAFT}*"):
            shutil.rmtree(unfinished, ignore_errors=True)

    def discard(self, shard: int) -> None:
        """Each node does this once its own save has ended, so the last finds the draft empty."""
        file = Path(self.file(shard))
        for remove in file.unlink, (file.parent / _STALE).unlink, file.parent.rmdir:
            with contextlib.suppress(OSError):
                remove()


def _numbers(directory: Path) -> list[int]:
    names = (re.fullmatch(r"shard-(\d+)\.h5", file.name) for file in directory.iterdir())
    return [int(name[1]) for name in names if name]


def _finish(directory: Path) -> None:
    """Every step can be repeated."""
    for committed in directory.glob(f"{_COMMITTED}*"):
        for file in committed.glob("shard-*.h5"):
            file.replace(directory / file.name)
        with contextlib.suppress(FileNotFoundError):
            for shard in map(int, (committed / _STALE).read_text().split()):
                (directory / _file_name(shard)).unlink(missing_ok=True)
        shutil.rmtree(committed)


def files_in(directory: Path) -> list[str]:
    _finish(directory)
    files = [f for f in directory.iterdir() if f.name.startswith("shard-") and f.suffix == ".h5"]
    if not files:
        raise FileNotFoundError(f"{str(directory)!r} holds no shard-*.h5 files")
    return sorted(map(str, files))
