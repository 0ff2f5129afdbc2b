"""Which files a deployment sends, given the names that a router answers with."""

import io
import zipfile

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from volery.client import VoleryError, uploads
from volery.protos import volery_pb2 as pb


@given(
    name=st.text("ab .,:#'\"\\/[{}é本🦉\xa0\t", min_size=1, max_size=60),
    style=st.sampled_from([None, "'", '"']),
    flow=st.booleans(),
    unicode=st.booleans(),
)
def test_a_name_is_sent_however_yaml_spells_it(tmp_path, name, style, flow, unicode):
    name = name.replace("/", "x/x") + ".csv"
    (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_text("owl")
    form = {"default_style": style, "default_flow_style": flow, "allow_unicode": unicode}
    text = yaml.safe_dump({"catalogues": {"goods": {"file": name}}}, width=20, **form)
    pipeline = pb.ListPipelineFilesRequest(file_name=str(tmp_path / "shop.yaml"), text=text)

    sent = b"".join(piece.content for piece in uploads.deployment(pipeline, [name], None))
    assert zipfile.ZipFile(io.BytesIO(sent)).read(name) == b"owl"


@pytest.mark.parametrize("name", ["notes.txt", "goods.csv", "old/goods", "old/../notes.txt"])
def test_a_file_that_the_pipeline_does_not_name_is_not_sent(tmp_path, name):
    (tmp_path / "old").mkdir()
    (tmp_path / name).write_text("private")
    (file := tmp_path / "shop.yaml").write_text("catalogues: {goods: old/goods.csv}")
    with pytest.raises(VoleryError, match=r"shop\.yaml does not name"):
        uploads.deployment(uploads.pipeline_file(file), [name], None)


def test_a_named_file_that_is_missing_is_reported(tmp_path):
    (file := tmp_path / "shop.yaml").write_text("catalogues: {goods: goods.csv}")
    with pytest.raises(VoleryError, match=r"INVALID_ARGUMENT: cannot read .*goods\.csv"):
        uploads.deployment(uploads.pipeline_file(file), ["goods.csv"], None)
