import gzip
import io
import tarfile
import zipfile

import pytest

from trainer.errors import FatalError
from trainer.run import code
from trainer.storage import open_storage


@pytest.mark.parametrize(
    "damage",
    [b"", b"not gzip", gzip.compress(b"other"), gzip.compress(b"code")[:-5]],
    ids=["empty", "not gzip", "other code", "cut short"],  # gzip's bytes hold the time.
)
def test_a_damaged_copy_is_refused_and_storing_again_mends_it(tmp_path, damage):
    storage, digest = open_storage(str(tmp_path)), code.digest_of(b"code")
    with pytest.raises(FatalError, match="is missing"):
        code.fetch(storage, digest)
    storage.write(f"code/{digest}.tar.gz", damage)
    with pytest.raises(FatalError, match="is damaged"):
        code.fetch(storage, digest)
    code.store(storage, b"code")
    assert code.fetch(storage, digest) == b"code"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../outside", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_nothing_is_unpacked_that_leads_out_of_the_folder_or_is_special(tmp_path, name, kind):
    member, buffer = tarfile.TarInfo(name), io.BytesIO()
    member.type, member.linkname = kind, ".."
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member)
    with pytest.raises(FatalError, match="not safe to unpack"):
        code.unpack(buffer.getvalue(), tmp_path / "copy")
    assert not list(tmp_path.iterdir())


def test_unpacked_code_can_be_zipped(tmp_path):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("task.py"))
    code.unpack(buffer.getvalue(), tmp_path)
    assert zipfile.ZipInfo.from_file(tmp_path / "task.py").date_time[0] > 1980


def test_an_absolute_name_lands_inside_the_folder_and_loses_its_special_mode(tmp_path):
    member, buffer = tarfile.TarInfo(f"{tmp_path}/outside"), io.BytesIO()
    member.mode = 0o4777
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member)
    code.unpack(buffer.getvalue(), tmp_path / "copy")
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]
    assert [path.stat().st_mode & 0o7777 for path in tmp_path.rglob("outside")] == [0o755]
