"""Tests the reading of a cluster's token, TLS variables and address."""

import pytest

from lease_reaper.model.errors import ReadError, UsageError
from lease_reaper.raycluster.address import gcs_address
from lease_reaper.raycluster.credentials import Credentials


@pytest.fixture
def read(tmp_path):
    return lambda **env: Credentials.from_environment({"HOME": str(tmp_path), **env})


@pytest.mark.parametrize(
    "content",
    [
        b"sesame",
        b"sesame\n",
        b" sesame\r\n\r\n",
        b"\xef\xbb\xbfsesame",
        "sesame\r\n".encode("utf-16"),
    ],
)
def test_a_token_file_gives_the_same_token_however_it_was_saved(read, tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    assert read(RAY_AUTH_TOKEN_PATH=str(tmp_path / "token")).token == "sesame"


@pytest.mark.parametrize("content", [b"", b"sesame\nsesame", "sesamé".encode(), b"sesame\0"])
def test_a_bad_token_is_refused_and_not_shown(read, tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(ReadError, match="The token file") as refused:
        read(RAY_AUTH_TOKEN_PATH=str(tmp_path / "token"))
    assert "sesam" not in str(refused.value).replace(str(tmp_path), "")


def test_the_sources_of_a_token_have_the_same_precedence_as_in_ray(read, tmp_path):
    assert read().token is None
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("from-home")
    assert read().token == "from-home"
    assert read(RAY_AUTH_TOKEN="sesame", RAY_AUTH_TOKEN_PATH="/missing").token == "sesame"
    assert read(RAY_AUTH_TOKEN="sesame", RAY_AUTH_MODE="disabled").token is None
    assert "sesame" not in repr(read(RAY_AUTH_TOKEN="sesame"))


@pytest.mark.parametrize(
    ("env", "named"),
    [
        ({"RAY_AUTH_MODE": "token"}, "Set RAY_AUTH_TOKEN"),
        ({"RAY_AUTH_TOKEN_PATH": "/missing"}, "No such file"),
        ({"RAY_USE_TLS": "1", "RAY_TLS_CA_CERT": "x"}, "RAY_TLS_SERVER_CERT, RAY_TLS_SERVER_KEY"),
    ],
)
def test_the_error_names_the_missing_credential(read, env, named):
    with pytest.raises(ReadError, match=named):
        read(**env)


@pytest.mark.parametrize("text", ["head.ray.svc:6379", "10.0.0.1:1", "[fd00::1]:6379"])
def test_a_parsed_address_prints_as_it_was_given(text):
    assert str(gcs_address(f" {text} ")) == text


@pytest.mark.parametrize("text", ["auto", ":6379", "head:0", "head:70000", "a/b:1", "fd00::1:6379"])
def test_a_malformed_address_is_refused(text):
    with pytest.raises(UsageError, match="HOST:PORT"):
        gcs_address(text)


def test_a_token_file_is_read_at_each_call(read, tmp_path):
    (file := tmp_path / "token").write_text("first")
    credentials = read(RAY_AUTH_TOKEN_PATH=str(file))
    file.write_text("second")
    assert credentials.headers == {"authorization": "Bearer second"}
