"""The conversation in a row, in the form that a chat template takes."""

import re
from typing import Any, NamedTuple

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import parse_json
from zerotrain.integrations.huggingface.rows import Row, brief

Message = dict[str, Any]

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# ShareGPT's names, and Gemini's.
_OTHER_NAMES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_LIST_START = re.compile(r"\s*\[")


class Conversation(NamedTuple):
    """The assistant's turns before `first` belong to the prompt."""

    messages: list[Message]
    first: int = 0
    tools: list[Any] | None = None


def conversation_of(row: Row) -> Conversation:
    """From `messages`, ShareGPT's `conversations`, or `prompt` and `completion`."""
    fields = row.fields
    key = next((key for key in _CONVERSATION_KEYS if key in fields), None)
    if key:
        prompt = []
        rest = messages_of(_as_list(fields[key], key, row.place), key, row.place)
    elif "prompt" in fields and "completion" in fields:
        prompt = messages_of(fields["prompt"], "prompt", row.place, "user")
        rest = messages_of(fields["completion"], "completion", row.place, "assistant")
    else:
        raise InputError(
            f'{row.place}: a row needs "messages", "conversations", or "prompt" and "completion". '
            f"This one has {brief(list(fields))}."
        )
    messages = prompt + rest
    if fields.get("system") and messages[0]["role"] != "system":
        prompt = messages_of(fields["system"], "system", row.place, "system") + prompt
    return Conversation(prompt + rest, len(prompt), tools_of(row))


def tools_of(row: Row) -> list[Any] | None:
    tools = row.fields.get("tools")
    return _as_list(tools, "tools", row.place) if tools else None


def messages_of(value: Any, key: str, place: str, role: str = "user") -> list[Message]:
    """`value` is the row's `key`: a list of messages, a single one, or a text, which `role` then says."""
    if isinstance(value, str):
        value = {"role": role, "content": value}
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) or not value:
        raise InputError(f'{place}: "{key}" must have a message or more, and is {brief(value)}.')
    return [_message(each, f'{place}: message {number} of "{key}"') for number, each in enumerate(value, 1)]


def _as_list(value: Any, key: str, place: str) -> list[Any]:
    # A table's column often holds its lists as JSON text.
    if isinstance(value, str) and _LIST_START.match(value):
        try:
            value = parse_json(value, place)
        except ValueError as error:
            raise InputError(f'{place}: "{key}" is a text that is not valid JSON ({error}).') from None
    if not isinstance(value, list):
        raise InputError(f'{place}: "{key}" must be a list, and is {brief(value)}.')
    return value


def _message(given: Any, what: str) -> Message:
    if not isinstance(given, dict):
        raise InputError(f'{what} must be an object with "role" and "content", and is {brief(given)}.')
    # Parquet gives each message the keys of all the others, as nulls.
    message = {key: value for key, value in given.items() if value is not None}
    for key, in_sharegpt in (("role", "from"), ("content", "value")):
        if key not in message and in_sharegpt in message:
            message[key] = message.pop(in_sharegpt)
    if message.get("tool_calls"):
        message.setdefault("content", "")
    for key in ("role", "content"):
        if key not in message:
            raise InputError(f'{what} has no "{key}".')
    return message | {"role": _role(message["role"], what), "content": _text(message["content"], what)}


def _role(given: Any, what: str) -> str:
    name = str(given).strip().lower()
    role = _OTHER_NAMES.get(name, name)
    # Most templates would write any role out, so a misspelt assistant would never be trained.
    if role not in _ROLES:
        raise InputError(f"{what} has the role {brief(given)}. Make it one of {', '.join(_ROLES)}.")
    return role


def _text(content: Any, what: str) -> str:
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"{what} must have text as its content, and has {brief(content)}.")
    try:
        content.encode()
    except UnicodeEncodeError as error:
        half = brief(content[error.start])
        raise InputError(f"{what} has {half}, which is half of a character. Remove it.") from None
    return content


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
