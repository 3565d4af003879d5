from tests.report.browsers import wait_for


def test_errors_and_requests_are_noticed(visit, browser, tmp_path):
    policy = """<meta http-equiv="Content-Security-Policy" content="img-src 'none'">"""
    (tmp_path / "page.html").write_text(
        f"{policy}<img src=other.png><script>throw new Error('broken')</script>"
    )
    page = visit(tmp_path / "page.html")
    expected = ["broken", "failed to load", *["blocked"] * (browser[0].name == "chrome")]
    wait_for(lambda: page.run("return faults.length") >= len(expected))
    faults = " ".join(page.faults())
    assert all(word in faults for word in expected)
