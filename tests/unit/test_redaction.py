"""A secret is taken out of a text in each of its spellings, and in parts."""

import base64
import json
from urllib.parse import quote, urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repromatrix.errors import HarnessError
from repromatrix.run.redaction import redactor_for

SECRET = "tok/én+With=Chars99-AbCdEfGh"
redact = redactor_for({"TOKEN": SECRET})


@pytest.mark.parametrize(
    "spelling",
    [
        SECRET,
        json.dumps(SECRET)[1:-1],
        repr(SECRET.encode())[2:-1],
        quote(SECRET, safe=""),
        urlencode({"": SECRET})[1:],
        SECRET.encode().hex(),
        SECRET[3:14],
        f"{SECRET[:4]}...",
        f"...{SECRET[-5:]}",
    ],
)
def test_a_spelling_is_replaced_and_the_rest_stays(spelling):
    assert redact(f"é ({spelling}) \udce9") == r"é ([redacted TOKEN]) \udce9"


@given(st.binary(max_size=5), st.binary(max_size=5))
def test_base64_at_any_offset(before, after):
    kept = redact(base64.b64encode(before + SECRET.encode() + after).decode())
    assert len(kept.replace("[redacted TOKEN]", "")) <= (len(before + after) + 3) * 4 // 3 + 2


def test_a_fragment_across_the_edge_of_a_block():
    assert SECRET[8:20] not in redact("x" * ((1 << 20) - 5) + SECRET[8:20])


def test_of_a_url_or_a_folder_only_what_is_secret_goes_in_parts(tmp_path):
    passed = {"DB": "postgres://me:S3cr3t@db.example/x", "HOME": str(tmp_path)}
    text = f"postgres://other S3cr3t {tmp_path.parent} {tmp_path}"
    kept = f"postgres://other [redacted DB] {tmp_path.parent} [redacted HOME]"
    assert redactor_for(passed)(text) == kept


@pytest.mark.parametrize(
    "url",
    [
        "https://me:SEKRET-1@index.example/simple",
        "https://SEKRET-1@index.example/simple",
        "https://index.example/t/SEKRET-1/simple",
        "https://index.example/simple?token=SEKRET-1",
    ],
)
def test_an_indexes_credentials(url):
    said = str(HarnessError(f"({url}) failed"))
    assert said in [f"(https://index.example/{path}) failed" for path in ("simple", "...")]
    assert "SEKRET" not in redactor_for({}, [f"--index-url {url}"])(f"{url} and SEKRET-1")


@pytest.mark.parametrize(
    "value",
    [
        '{"token_uri": "https://auth.example/token", "private_key": "SEKRETabcdefghij"}',
        "BlobEndpoint=https://me.example/;AccountKey=SEKRETabcdefghij;",
        "https://SEKRETabcdefghij:x-oauth-basic@git.example/repo",
        "https://hooks.example/services/SEKRETabcdefghij",
    ],
)
def test_a_value_that_holds_a_url_goes_in_parts_too(value):
    assert redactor_for({"V": value})("(SEKRETabcd)") == "([redacted V])"


def test_a_name_that_the_matrix_spells_out_stays():
    redact = redactor_for({"MODEL": "resnet50"}, public=["resnet50_loss"])
    assert redact("resnet50_loss of resnet50") == "resnet50_loss of [redacted MODEL]"


def test_a_token_that_was_never_passed_is_known_by_its_form():
    text = f'login("hf_{"x" * 34}") at db://me:hunter2@host, in hf_hub_download at db://host:1/a@b'
    assert redactor_for({})(text) == (
        'login("[redacted token]") at db://me:[redacted token]@host, '
        "in hf_hub_download at db://host:1/a@b"
    )
