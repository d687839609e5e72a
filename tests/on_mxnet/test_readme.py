from tests.test_docs import ROOT, code_of


def test_the_readmes_example_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_of(ROOT / "README.md", mxnet=True), names := {})
    assert names["trainer"].stats.steps > 0
