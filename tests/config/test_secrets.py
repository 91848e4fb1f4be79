"""What counts as a secret, and what a stored config and a message show in its place."""

import json
import pickle
import sys
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.project import BASE
from zerotrain.config.read.resolving import (
    check_config,
    override,
    parse_overrides,
    to_json,
    to_values,
    variables_checksums,
)
from zerotrain.errors import InputError
from zerotrain.secrets import redaction
from zerotrain.secrets.redaction import MASK, redact, redact_command

SECRET = "made-up-s3cret"
SECRET_KEYS = """token hf_token hub_token use_auth_token accessToken backend_token api_key apikey X-Api-Key password
    PGPASSWORD password2 passwd db_pass pwd secret client_secret aws_secret_access_key account_key private_key wandb_key
    Authorization auth credentials cookie webhook_url github_pat token_value"""
PLAIN_KEYS = """tokenizer tokenizer_name eos_token pad_token bos_token unk_token mask_token pad_token_id max_tokens
    special_tokens token_dim sample_token key sort_key keys keypoints author first_pass bypass pattern password_file
    api_key_env secret_name"""


def stored(**arguments):
    config = check_config(override(BASE, {f"model.{key}": value for key, value in arguments.items()}))
    assert all(config.model[key] == value for key, value in arguments.items())
    return {key: value for key, value in to_json(config)["model"].items() if key != "type"}


def test_a_key_is_told_by_its_name():
    assert stored(**dict.fromkeys(PLAIN_KEYS.split(), "some-text")) == dict.fromkeys(PLAIN_KEYS.split(), "some-text")
    for key in SECRET_KEYS.split():
        assert stored(**{key: "abc"}) == {key: MASK}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("token", True),
        ("token", None),
        ("token", ""),
        ("token", 50256),
        ("user_token", "<|user|>"),
        ("token", dict(kind="conv", width=8)),
        ("credentials", "/etc/account.json"),
        ("key", "Car/3d/moderate/R40"),
        ("root", "https://host:8080/data@v2"),
        ("root", "ssh://git@host/data"),
        ("root", "hf://datasets/name@main"),
        ("score", "val:AP@0.5"),
        ("revision", "0123456789abcdef0123456789abcdef01234567"),
    ],
)
def test_what_only_looks_like_a_secret_stays(key, value):
    assert stored(**{key: value}) == {key: value}


@pytest.mark.parametrize(
    "value",
    [
        "https://me:%s@host/a",
        "redis://:%s@host:6379",
        "me:%s@proxy.example:8080",
        "https://%s-as-the-user@host/a",
        "https://host/a?x=1&access_token=%s&y=2",
        "https://host/a?X-Amz-Signature=%s",
        "AccountName=a;AccountKey=%s;Suffix=b",
        "host=a password=%s user=b",
        '{"api_key": "%s"}',
        "Bearer %s-4711",
        "https://hooks.slack.com/services/%s",
    ],
)
def test_a_secret_inside_a_text_is_told_by_its_form(value):
    masked = value.replace("%s-as-the-user", "%s").replace("%s-4711", "%s") % MASK
    assert stored(source=[value % SECRET]) == dict(source=[masked])


def test_secrets_in_any_shape_and_place():
    given = dict(
        password=123456,
        auth=("me", SECRET),
        headers={"Authorization": f"Token {SECRET}"},
        credentials=dict(type="basic", id="abc"),
        root=Path("https://me:another-one@host"),
        name="hf_" + "a" * 34,
        key="0123456789abcdef" * 2,
        elsewhere=f"/data/{SECRET}/a",
        weights={"https://me:abc@host": 1},
    )
    assert stored(**given) == dict(
        password=MASK,
        auth=[MASK, MASK],
        headers={"Authorization": MASK},
        credentials=dict(type="basic", id=MASK),
        root=f"https:/me:{MASK}@host",
        name=MASK,
        key=MASK,
        elsewhere=f"/data/{MASK}/a",
        weights={f"https://me:{MASK}@host": 1},
    )


@given(st.text("ab1'\"\\#:@/%&=é ", min_size=1))
def test_a_secret_may_hold_any_character(middle):
    secret = f"AB{middle}CDE"
    config = check_config(override(BASE, {"model.token": secret}))
    assert to_json(config)["model"]["token"] == MASK
    redaction._known.clear()
    # A rank that was not forked learns it from the config.
    assert pickle.loads(pickle.dumps(config)).model["token"] == secret
    for spelling in (secret, repr(secret), json.dumps(secret), quote(secret, safe=""), repr(config)):
        assert "AB" not in redact(f"got {spelling}.") and "CDE" not in redact(f"got {spelling}.")


def test_a_stored_config_asks_for_its_secrets_by_name(read):
    secrets = {"model.token": SECRET, "data.train.root": "https://me:abc@host"}
    config = check_config(override(BASE, secrets))
    values = read("config.json", json.dumps(to_json(config)))
    with pytest.raises(InputError, match=r"--cfg-options model\.token=\.\.\. data\.train\.root=\.\.\."):
        check_config(values)
    for again in (check_config(override(values, secrets)), check_config(to_values(config))):
        assert again.model["token"] == SECRET and to_json(again) == to_json(config)


@pytest.mark.parametrize("word", ["model.token=[a,abc", "optimizer.token=abc", "train.steps=https://me:abc@host"])
def test_a_mistake_does_not_show_the_secret(word):
    with pytest.raises(InputError) as caught:
        check_config(override(BASE, parse_overrides([word])))
    assert "abc" not in f"{caught.value} {caught.value!r}"


def test_the_environment_and_the_command_give_their_secrets_away(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-shell")
    monkeypatch.setenv("STORE", "https://me:in%40address@host")
    monkeypatch.setenv("JUPYTER_TOKEN", "jupyter")
    monkeypatch.setenv("PWD", "/home/jupyter")
    monkeypatch.setattr(sys, "argv", ["train.py", "--token", "from-a-flag", "--pwd=abc", "--tokenizer", "tiny-one"])
    assert redact("from-the-shell in@address from-a-flag") == f"{MASK} {MASK} {MASK}"
    assert redact("/home/jupyter tiny-one") == "/home/jupyter tiny-one"
    assert redact_command(sys.argv) == ["train.py", "--token", MASK, f"--pwd={MASK}", "--tokenizer", "tiny-one"]
    assert stored(login="from-the-shell") == dict(login=MASK)


@pytest.mark.parametrize(
    "line",
    [
        'TOKEN: str | None = "%s"',
        "os.environ['WANDB_API_KEY'] = '%s'",
        'os.getenv("HF_TOKEN", "%s")',
        'parser.add_argument("--token", type=str, default="%s")',
        'get(url, headers={"X-Api-Key": "%s"}, mode="plain")',
        '"login(token=\\"%s\\")"',
        'password = (\n    "%s"\n)',
    ],
)
def test_a_secret_in_code(line):
    assert redact(line % SECRET) == line % MASK


def test_code_with_no_secret_stays_as_it_is():
    code = """
token = tokens[0]
if token == "the" or not password:
    login(token=token, password="", user="me", eos_token="end")
headers = {"Authorization": f"Bearer {token}"}
url = f"https://me:{password}@host/?token={token}"
"""
    assert redact(code) == code


def test_only_an_ordinary_settings_change_shows_in_the_checksums(monkeypatch):
    keys = {"optimizer.lr": "{{$LR|float}}", "model.token": "{{$A:}}", "model.id": "{{$MY_SECRET:}}"}
    keys |= {"model.source": "{{$SOURCE:}}", "model.password": SECRET}

    def checksums(salt="run", **changes):
        for name, value in (dict(LR="0.1", A="a", MY_SECRET="first-1", SOURCE="ftp://me:a@host") | changes).items():
            monkeypatch.setenv(name, value)
        return variables_checksums(check_config(override(BASE, keys)), salt).items()

    first = checksums()
    assert checksums(LR="1e-1", A="b", MY_SECRET="second-2", SOURCE="ftp://me:b@host") == first
    assert dict(checksums(LR="0.2", SOURCE="ftp://me:a@other") - first).keys() == {"optimizer.lr", "model.source"}
    assert not checksums("another run") & first
