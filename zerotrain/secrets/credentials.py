"""Tells a secret by its name or by its form. docs/reference/secrets.md states the rules."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence

Span = tuple[int, int]

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_FILLERS = {"value", "str", "string", "base"}
# These match a name's words, joined by "_".
_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase|code)|secret|credential|authori[sz]ation|cookie|webhook(_url)?)s?$"
    r"|(^|_)(o?auth|creds|pwd?|jwt|bearer)$"
    r"|(api|access|secret|private|account|auth|licen[sc]e|subscription|signing|encryption|ssh|wandb)_?keys?$"
    r"|(api|access|auth)_?tokens$"
    r"|(^|(^|_)(db|ftp|smtp|sql|redis|proxy|user|git|github|gitlab)_)pass$|(gh|git|github|gitlab)_pat$"
)
# Everything in a section of this name is a secret.
_SECRET_SECTION = re.compile(r"(secret|credential|cookie|password)s?$|(^|_)(o?auth|creds)$|api_?keys$")
# A model's vocabulary has these, and nuScenes calls its ids tokens.
_PLAIN_TOKEN = re.compile(
    r"(^|_)(bos|eos|eot|eod|sos|pad|padding|unk|unknown|oov|sep|cls|class|mask|blank|start|end|stop|init|special|image"
    r"|video|audio|placeholder|initializer|delimiter|prefix|suffix|lang|sample|scene|data|instance|log|lidar)_token$"
)
_VOCABULARY_ENTRY = re.compile(r"[\s▁]*(<.*>|\[.*\]|\d{1,7})\s*", re.DOTALL)
_RANDOM_RUN = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*+\d)(?=\d*+[A-Za-z])[A-Za-z0-9]{16}")
_NO_SECRET = re.compile(
    r"(?i:none|null|true|false)|[\W_]*|.*\{\{(\$\w+[:|].*|secret)\}\}.*"
    # Where the secret is to be found: a variable, or a file.
    r"|([A-Za-z]+ )?(\{[^{}]+\}|\$\{.+\}|\$\(.+|\$[A-Z_]+)|[\w./~-]+\.(json|pem|key|txt|ya?ml|toml|ini|p12)"
)

_NAME = r"(?<![\w-])(?P<name>[\w-]{2,80}+)"
_QUOTED = r"""(?=[\s(]{0,40}[rbf]?(?P<quote>\\?["'])(?P<value>(?:(?!(?P=quote))(?:\\.|.)){1,4096}+)(?P=quote))"""
# These hold a secret if the name is a secret's. Their values are looked at ahead, since one may hold another.
_NAMED = [
    re.compile(rf"""{_NAME}\\?["']?\]?(?:: ?[\w\[\]| ]{{1,30}}?)? {{0,40}}[=:]{_QUOTED}"""),
    re.compile(rf"""(?:getenv|environ\.get|setdefault)\(["']{_NAME}["'],{_QUOTED}"""),
    re.compile(rf"""["']{_NAME}["'],[^()]{{0,200}}?\bdefault={_QUOTED}"""),
    re.compile(rf"""[?&;]{_NAME}=(?=(?P<value>[^\s&;"'\\]{{1,4096}}))"""),
]
# Outside a program's code, a value needs no quotes.
_NAMED_WITHOUT_QUOTES = [
    re.compile(rf"""{_NAME}(?: {{0,40}}= {{0,40}}|: {{1,40}})(?=(?P<value>[^\s"'=]\S{{0,4096}}))"""),
    re.compile(r"""(?<!\S)--(?P<name>[\w-]{2,80}) {1,40}(?=["']?(?P<value>[^\s"'-][^\s"']{0,4096}))"""),
]
# These are secrets wherever they stand. A Path keeps only one of an address's two slashes.
_FORMS = [
    re.compile(r"""(?<=\w)://?[^\s:/"]{0,128}:(?!\d+/)(?P<value>[^\s"]{1,512})@"""),
    re.compile(r"""(?<=http)s?://?(?P<value>[\w.~%-]{16,512})@"""),
    re.compile(r"""(?i)[?&](?:sig|[\w-]{0,20}signature)=(?P<value>[^\s&"'\\]+)"""),
    re.compile(r"\b(?:Bearer|Basic) (?P<value>(?=[A-Za-z]{0,200}+[\d._~+/=-])[\w.~+/=-]{16,})"),
    re.compile(r"(?:hooks\.slack\.com/services/|discord\.com/api/webhooks/|api\.telegram\.org/bot)(?P<value>[\w/:-]+)"),
    re.compile(
        r"(?<![\w-])(?P<value>hf_[A-Za-z0-9]{30,}|gh[oprsu]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
        r"|sk-[\w-]{32,}|xox[abprs]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{35}|dapi[a-f0-9]{32}|wandb_v1_\w{30,}"
        r"|eyJ[\w-]{10,}+\.eyJ[\w-]{10,}+\.[\w-]{10,})"
    ),
]
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?P<body>(?:(?!-----).)*+)", re.DOTALL)
_LINE_OF_KEY = re.compile(r"(?<!\\)[A-Za-z0-9/][A-Za-z0-9+/=]{15,}")
# Only a whole setting is taken for these. Within other text they would be found by chance.
_LOGIN_AT_HOST = re.compile(r"[\w.-]+:(?P<value>[^\s/]+)@[A-Za-z0-9.-]+(\.[A-Za-z]+|\.\d+\.\d+|:\d+)(/\S*)?")
_SETTING_IN_TEXT = re.compile(rf"{_NAME}(?:=|: )(?=(?P<value>[^\s;&]{{1,4096}}))")


def is_secret(name: str, value: str) -> bool:
    """Whether a key, a flag or a variable of this name holds a secret, if this is its value."""
    words = _words(name)
    if _SECRET_NAME.search(words):
        is_named_so = True
    elif words.endswith("token"):
        is_named_so = not _PLAIN_TOKEN.search(words) and not _VOCABULARY_ENTRY.fullmatch(value)
    else:
        is_named_so = words.endswith("key") and bool(_RANDOM_RUN.search(value[:100]))
    return is_named_so and not _NO_SECRET.fullmatch(value)


def in_text(text: str, is_code: bool = True) -> Iterator[Span]:
    """Where the secrets are. In code and in messages, `token=name` holds none."""
    for pattern in _FORMS:
        for match in pattern.finditer(text):
            if not _NO_SECRET.fullmatch(match["value"]):
                yield match.span("value")
    for key in _PRIVATE_KEY.finditer(text):
        # Line by line, so that a diff keeps its lines.
        for line in _LINE_OF_KEY.finditer(text, *key.span("body")):
            yield line.span()
    yield from _named(text, _NAMED if is_code else _NAMED + _NAMED_WITHOUT_QUOTES)


def in_setting(keys: Sequence[str], value: str) -> list[str]:
    """The secrets in a value that stands under these keys of a config, or in a variable."""
    names = [key for key in keys if not key.isdigit() and key != "_tuple_"]
    if not names or names[-1] == "type":
        return []
    in_section = any(_SECRET_SECTION.search(_words(name)) for name in names[:-1])
    if is_secret("secret" if in_section else names[-1], value):
        return [value]
    spans = [*in_text(value), *_named(value, [_SETTING_IN_TEXT])]
    login = _LOGIN_AT_HOST.fullmatch(value)
    if login and not _NO_SECRET.fullmatch(login["value"]):
        spans.append(login.span("value"))
    return [value[start:end] for start, end in spans]


def in_command(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Each secret in `key=value`, `--flag=value` or `--flag value`, after the number of its word."""
    for number, (before, word) in enumerate(itertools.pairwise(["", *words])):
        name, equals, value = word.removeprefix("--cfg-options=").partition("=")
        found = in_setting(name.split("."), value) if equals else []
        if not word.startswith("-"):
            follows_flag = before.startswith("--") and "=" not in before
            found += in_setting([before if follows_flag else "word"], word)
        for secret in found:
            yield number, secret


def _named(text: str, patterns: Sequence[re.Pattern[str]]) -> Iterator[Span]:
    for pattern in patterns:
        position = 0
        while match := pattern.search(text, position):
            position = match.end()
            if is_secret(match["name"], match["value"]):
                position = match.end("value")
                yield match.span("value")


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> str:
    """Both "X-Api-Key" and "xApiKey2" give "x_api_key"."""
    # The shell's name for the working folder.
    if name == "PWD":
        return ""
    words = [word.lower() for word in _WORD.findall(name)]
    while words and words[-1] in _FILLERS:
        words.pop()
    return "_".join(words)
