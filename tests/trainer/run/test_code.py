import gzip
import io
import tarfile

import pytest

from trainer.errors import FatalError
from trainer.run import code
from trainer.storage import open_storage


@pytest.mark.parametrize("damage", [b"", b"not gzip", gzip.compress(b"other"), gzip.compress(b"code")[:-5]])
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
        ("{folder}/outside", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_only_plain_files_inside_the_folder_are_unpacked(tmp_path, name, kind):
    member, buffer = tarfile.TarInfo(name.format(folder=tmp_path)), io.BytesIO()
    member.type, member.linkname = kind, ".."
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member)
    with pytest.raises(FatalError, match="no plain file"):
        code.unpack(buffer.getvalue(), tmp_path / "copy")
    assert not list(tmp_path.iterdir())
