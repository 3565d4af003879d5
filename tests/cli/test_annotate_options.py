import pytest

from tests.loop import world


def test_the_question_and_explanations_reach_the_page(cli, tmp_path):
    cache, _ = world(tmp_path / "data", classes=("<=50K", ">50K"), size=30)
    explained = "--explain", "<=50K=at most, so x=50 counts", "--explain", ">50K = more than that"
    assert cli("annotate", cache.path, "-n", 3, "--question", "How much?", *explained)[0] == 0
    page = (tmp_path / "todo.html").read_text("utf-8")
    assert all(text in page for text in ("How much?", '"at most, so x=50 counts"', '"more than that"'))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--explain", "c0"], "takes CLASS=TEXT, not 'c0'"),
        (["--explain", "c00=text"], "Unknown class for --explain 'c00'. Did you mean c0?"),
        (["--attribute", "blur", "--explain", "c0=text"], "Unknown value for --explain 'c0'"),
    ],
)
def test_a_wrong_explanation_is_refused_before_anything_is_written(cli, tmp_path, options, message):
    status, _, messages = cli("annotate", world(tmp_path / "data", size=60)[0].path, *options)
    assert status and message in " ".join(messages.split()) and not list(tmp_path.glob("todo.*"))
